"""From samples and rollouts to the arrays of the belief kernels. The orchestrator and the trainer both use it."""
