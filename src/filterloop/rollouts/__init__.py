"""Rollouts: from samples and an engine to graded groups. It runs in workers, and holds no collective."""
