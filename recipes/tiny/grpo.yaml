# The help desk, stage 3 without a critic: stop being rude.
#     python grpo.py --config recipes/tiny/grpo.yaml
model_name_or_path: runs/tiny-sft
reward_model_path: runs/tiny-reward
dataset_name: recipes/tiny/pairs.jsonl
response_length: 16
learning_rate: 5.0e-5
batch_size: 16
total_episodes: 192
eval_group_size: 16  # responses to each of the five held-out prompts
save_steps: 0
output_dir: runs/tiny-grpo
