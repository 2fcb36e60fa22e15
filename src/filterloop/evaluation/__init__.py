"""Comparing arms on suites, free of Prefect."""
