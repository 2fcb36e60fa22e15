"""What a stage needs of each device's memory. It is arithmetic alone, so both the orchestrator and workers use it."""
