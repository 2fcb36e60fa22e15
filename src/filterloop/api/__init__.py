"""Single steps, to be called from Python."""
