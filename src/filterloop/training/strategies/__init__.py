"""How the ranks of a job share the weights, the gradients and the optimizer."""
