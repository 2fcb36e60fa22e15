"""Grading completions."""
