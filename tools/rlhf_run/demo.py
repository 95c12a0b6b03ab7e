"""The settings and prompts of `rlhf-ppo --demo`. Other flags override its settings."""

DEMO = """
    --model_name_or_path distilbert/distilgpt2 --dataset_name built-in --num_shared_layers 2
    --reward_model_path distilbert/distilbert-base-uncased-finetuned-sst-2-english --reward_label POSITIVE
    --total_episodes 1024 --batch_size 32 --response_length 16 --stop_token none --temperature 1 --kl_coef 0.24
    --num_ppo_epochs 1 --num_mini_batches 2 --learning_rate 2.5e-4 --warmup_steps 2 --eval_samples 16 --save_steps 0
"""  # with a stop token, some seeds learn to stop after a few words, which costs less KL
SUBJECTS = "This movie|The film|The plot|The acting|Its ending|The script|The director|Her performance|It|Every scene"
VERBS = "| is| was| is not| has| feels like| never| tries to| is too| seems|, for all its| would have been"
OPENINGS = (  # of film reviews, model-written
    "A|An|I|If you|Although the|There is no|What a|One of the|Not|For all its|Despite a|Even the|At times|As a|While it"
    "|Nothing in|You will|We get|Too many|Like most|In the end,|After an hour|More of a|Just another|So much|With its"
    "|When the|Unfortunately,|Sadly|Nobody|The only|The worst|The problem|I thought|I can't|It's hard to|Less a|Why"
    "|Slow and|Dark,|Loud,|All the|Somehow|Without|Hardly|Most of|Watching it|Far from|Neither|Maybe|By the time"
)
DEMO_PROMPTS = OPENINGS.split("|") + [subject + verb for subject in SUBJECTS.split("|") for verb in VERBS.split("|")]
