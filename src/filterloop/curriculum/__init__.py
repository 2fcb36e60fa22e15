"""The decisions between rounds: scores, the next pool and the next checkpoint."""
