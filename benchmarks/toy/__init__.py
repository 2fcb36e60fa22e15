"""A transformer small enough to train hundreds of times, and tasks for it."""
