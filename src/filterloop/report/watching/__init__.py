"""What the Prefect UI is given to show. Nothing here talks to Prefect."""
