"""What the orchestrator and the workers hand to each other."""
