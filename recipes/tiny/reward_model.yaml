# The help desk, stage 2: learn that the kind reply is the better one.
#     python reward_model.py --config recipes/tiny/reward_model.yaml
model_name_or_path: runs/tiny-sft
dataset_name: recipes/tiny/pairs.jsonl
learning_rate: 5.0e-5
batch_size: 8
num_train_epochs: 3
normalize_on: all
normalize_std: true
save_steps: 0
output_dir: runs/tiny-reward
