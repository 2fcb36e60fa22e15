"""Entry points of the processes that hold a model. Each reads one job file."""
