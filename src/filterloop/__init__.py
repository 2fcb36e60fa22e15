"""Reinforcement learning in rounds, on the samples that are still worth training on."""
