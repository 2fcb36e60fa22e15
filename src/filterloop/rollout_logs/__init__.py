"""Judging samples by the rollouts that another trainer has logged."""
