# TL;DR, stage 2 of 3. The papers shift scores so that reference summaries average 0; here the chosen ones do.
#     rlhf-run reward_model.py --config recipes/tldr/reward_model.yaml
model_name_or_path: runs/tldr-sft
dataset_name: trl-lib/tldr-preference
preprocess: recipes/tldr/hooks.py:format_post
max_length: 638
learning_rate: 3.0e-6
lr_scheduler_type: cosine
batch_size: 64
num_train_epochs: 1
normalize_on: chosen
output_dir: runs/tldr-reward
