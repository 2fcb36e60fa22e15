"""From users' files to samples, and from samples to token ids."""
