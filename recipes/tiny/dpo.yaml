# The help desk, from stage 1 directly: prefer the kind reply, with no reward model.
#     python dpo.py --config recipes/tiny/dpo.yaml
model_name_or_path: runs/tiny-sft
dataset_name: recipes/tiny/pairs.jsonl
learning_rate: 2.0e-5
batch_size: 8
save_steps: 0
output_dir: runs/tiny-dpo
