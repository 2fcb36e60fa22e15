"""Training, inside a worker: GRPO and PPO, SFT and reward models, and outside trainers."""
