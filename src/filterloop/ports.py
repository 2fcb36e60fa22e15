"""A port at which the ranks of a job can meet."""

import socket


def free_port() -> int:
    """On every interface. It is not held, so use it at once."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        port: int = probe.getsockname()[1]
        return port
