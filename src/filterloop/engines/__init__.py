"""Loading, running and saving models: those that generate completions, and those that score them."""
