"""One Prefect task per stage: its inputs, its cache key and its outputs."""
