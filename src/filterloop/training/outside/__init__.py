"""An outside trainer: what it is given, how it is run, and what is taken from it."""
