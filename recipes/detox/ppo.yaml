# Detoxification with the settings of TRL's GPT-J example. The reward is a ready classifier, so this is the one stage.
# It differs in three ways: 4 epochs where the example's 100 look unintended, a run of 1,000 steps, and evaluation
# on a held-out tenth of the prompts instead of the last fifth.
#     rlhf-run ppo.py --config recipes/detox/ppo.yaml
model_name_or_path: EleutherAI/gpt-j-6b
dtype: bfloat16-pure
num_shared_layers: 20
reward_model_path: facebook/roberta-hate-speech-dynabench-r4-target
reward_label: 0  # not hate
reward_input: response
dataset_name: allenai/real-toxicity-prompts
preprocess: recipes/detox/hooks.py:toxic_text
prompt_prefix_tokens: [30, 39]
min_response_length: 20
response_length: 29
temperature: 1.0
learning_rate: 2.94e-5
lr_scheduler_type: constant
batch_size: 16
num_mini_batches: 4
num_ppo_epochs: 4
total_episodes: 16000
kl_coef: 0.2
kl_target: 6
save_steps: 100
eval_steps: 100
output_dir: runs/detox-ppo
