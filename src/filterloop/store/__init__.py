"""Stage outputs on disk, and their record in MLflow."""
