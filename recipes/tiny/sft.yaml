# A help desk in three short stages, on model-written data. Stage 1: answer and stop, half kindly and half rudely.
#     python sft.py --config recipes/tiny/sft.yaml
model_name_or_path: distilbert/distilgpt2
dataset_name: recipes/tiny/replies.jsonl
learning_rate: 1.0e-4
batch_size: 8
num_train_epochs: 3
save_steps: 0
output_dir: runs/tiny-sft
