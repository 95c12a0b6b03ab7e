# TL;DR summarisation (Stiennon et al. 2020) with the settings of Huang et al. 2024. Stage 1 of 3.
#     rlhf-run sft.py --config recipes/tldr/sft.yaml
model_name_or_path: EleutherAI/pythia-1b-deduped  # they also train 2.8b and 6.9b
dataset_name: trl-lib/tldr
preprocess: recipes/tldr/hooks.py:format_post
train_on_prompt: true  # the rows keep their `prompt`, by which every stage holds rows out
learning_rate: 3.0e-6
lr_scheduler_type: cosine
batch_size: 128
num_train_epochs: 1
output_dir: runs/tldr-sft
