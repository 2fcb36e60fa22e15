"""Prefect flows: the order of things."""

from filterloop.privacy import turn_off_usage_reports

# Any Prefect worker may import a flow, so this cannot be left to our command line.
turn_off_usage_reports()
