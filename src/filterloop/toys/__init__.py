"""Synthetic data and tokenizers for the demos and the tests."""
