# TL;DR, stage 3 of 3.
#     rlhf-run ppo.py --config recipes/tldr/ppo.yaml
model_name_or_path: runs/tldr-sft
reward_model_path: runs/tldr-reward
value_model_path: runs/tldr-reward
dataset_name: trl-lib/tldr
preprocess: recipes/tldr/hooks.py:format_post
max_prompt_length: 512
response_length: 53
temperature: 0.7
missing_eos_score: -1
learning_rate: 3.0e-6
lr_scheduler_type: linear
batch_size: 512
num_mini_batches: 1
num_ppo_epochs: 4
total_episodes: 1000000
kl_coef: 0.05
eval_steps: 100
output_dir: runs/tldr-ppo
