# The descriptiveness task of Ziegler et al. 2019. Stage 1 of 2: they start from GPT-2 itself, without SFT.
#     rlhf-run reward_model.py --config recipes/descriptiveness/reward_model.yaml
model_name_or_path: openai-community/gpt2
dataset_name: trl-internal-testing/descriptiveness-sentiment-trl-style
dataset_train_split: descriptiveness
preprocess: recipes/sentiment/hooks.py:as_continuations
learning_rate: 5.0e-5
lr_scheduler_type: linear
batch_size: 32
num_train_epochs: 1
normalize_on: all
normalize_std: true
output_dir: runs/descriptiveness-reward
