"""Converts samples to tokens, by the model's chat template."""
