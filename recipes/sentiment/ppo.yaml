# The sentiment task of Ziegler et al. 2019. Stage 2 of 2.
#     python ppo.py --config recipes/sentiment/ppo.yaml
model_name_or_path: openai-community/gpt2
reward_model_path: runs/sentiment-reward
dataset_name: trl-internal-testing/descriptiveness-sentiment-trl-style
dataset_train_split: sentiment
response_length: 24
stop_token: none
temperature: 0.7
whiten_rewards: true
learning_rate: 1.0e-5
lr_scheduler_type: linear
batch_size: 512
num_mini_batches: 1
num_ppo_epochs: 4
total_episodes: 1000000
kl_coef: 0.15
kl_target: 6
kl_horizon: 10000
eval_steps: 100
output_dir: runs/sentiment-ppo
