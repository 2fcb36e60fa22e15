"""Settings: their schema, and how files, recipes and overrides become one checked Config."""
