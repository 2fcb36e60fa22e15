"""`filterloop up`: the servers that `prefect deployment run` needs."""

import click

from filterloop.cli.options import traceback_option


@click.command()
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Listen here. Both servers ask for a password, and neither encrypts.",
)
@click.option("--port", type=click.IntRange(1, 65535), help="Prefect's port.  [default: 4200, or any free one]")
@click.option("--mlflow-port", type=click.IntRange(1, 65535), help="MLflow's port.  [default: 5000, or any free one]")
@click.option("--runs", type=click.IntRange(1), default=1, show_default=True, help="Runs that go on at once.")
@traceback_option
def up(host: str, port: int | None, mlflow_port: int | None, runs: int) -> None:
    """Serve the Prefect UI, a worker and the MLflow UI until Ctrl-C."""
    from filterloop.api.serving import serve

    serve(host, port, mlflow_port, runs)
