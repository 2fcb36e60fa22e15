"""From another system's command line to a config. One table for each system drives `init --from` and its docs page."""
