"""Generating completions."""
