"""Training on replies that are given, and not sampled: SFT and reward models."""
