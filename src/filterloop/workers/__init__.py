"""The worker process: an entry point for each kind of job, and the parts that only those use."""
