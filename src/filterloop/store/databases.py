"""The databases behind MLflow and Prefect: where they are, and why one cannot be used."""

import asyncio
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filterloop.errors import BadInput, RetryableError
from filterloop.privacy import without_credentials

# SQLAlchemy is imported only where it is used: `status` and the like need this module, and should start at once.
if TYPE_CHECKING:
    from sqlalchemy import URL

_CONNECT_SECONDS = 10
_POSTGRES_PORT = 5432
_REFUSAL = re.compile(r"authentication failed|no password supplied|does not exist|pg_hba\.conf|permission denied")


@dataclass(frozen=True)
class Database:
    owner: str
    variable: str
    driver: str

    @property
    def example(self) -> str:
        return f"postgresql+{self.driver}://USER@HOST/{self.owner.lower()}"


MLFLOW_DATABASE = Database("MLflow", "MLFLOW_TRACKING_URI", "psycopg")
PREFECT_DATABASE = Database("Prefect", "PREFECT_SERVER_DATABASE_CONNECTION_URL", "asyncpg")
_OLDER_PREFECT_VARIABLE = "PREFECT_API_DATABASE_CONNECTION_URL"


def sqlite_file(url: str) -> Path | None:
    found = re.match(r"sqlite(?:\+\w+)?:///(?:file:)?([^?]+)", url)
    return Path(found[1]).absolute() if found and found[1] != ":memory:" else None


def is_postgres(url: str) -> bool:
    return url.startswith("postgres")


def prefect_database_url(folder: Path) -> str:
    """Return the database URL for this PREFECT_HOME without asking Prefect, which reads its settings once."""
    given = os.environ.get(PREFECT_DATABASE.variable) or os.environ.get(_OLDER_PREFECT_VARIABLE)
    return given or f"sqlite+aiosqlite:///{folder}/prefect.db"


def require_separate_databases(tracking_uri: str, prefect_url: str) -> None:
    """MLflow and Prefect each keep their schema's version in a table of the same name."""
    if not (is_postgres(tracking_uri) and is_postgres(prefect_url)):
        return
    urls = _parsed(MLFLOW_DATABASE, tracking_uri), _parsed(PREFECT_DATABASE, prefect_url)
    # A user or a query may choose a schema of its own.
    places = {(url.host, url.port or _POSTGRES_PORT, url.database, url.username, str(url.query)) for url in urls}
    if len(places) == 1:
        raise BadInput(
            f"{MLFLOW_DATABASE.variable} and {PREFECT_DATABASE.variable} both name the database "
            f"{urls[0].database!r}, where their tables would clash. Create one for each."
        )


def require_mlflow_database(url: str) -> None:
    """Fail fast, since MLflow would retry any error for some minutes."""
    from sqlalchemy import NullPool, create_engine

    parsed = _parsed(MLFLOW_DATABASE, url)
    with _explaining_faults(MLFLOW_DATABASE, url):
        patient = parsed.set(query={"connect_timeout": str(_CONNECT_SECONDS), **parsed.query})
        create_engine(patient, poolclass=NullPool).connect().close()


def require_prefect_database(url: str) -> None:
    from sqlalchemy import NullPool
    from sqlalchemy.ext.asyncio import create_async_engine

    async def connect() -> None:
        async with create_async_engine(parsed, poolclass=NullPool, connect_args={"timeout": _CONNECT_SECONDS}).begin():
            pass

    parsed = _parsed(PREFECT_DATABASE, url)
    if parsed.drivername != f"postgresql+{PREFECT_DATABASE.driver}":
        raise BadInput(f"{PREFECT_DATABASE.variable} must name Prefect's driver, as in {PREFECT_DATABASE.example}.")
    with _explaining_faults(PREFECT_DATABASE, url):
        asyncio.run(connect())


def _parsed(database: Database, url: str) -> "URL":
    from sqlalchemy import make_url
    from sqlalchemy.exc import ArgumentError

    # The address is not shown, because in a faulty one the password cannot be told from the rest.
    faulty = BadInput(f"{database.variable} is not an address like {database.example}. Write a password's @ as %40.")
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        raise faulty from None
    if parsed.get_backend_name() != "postgresql" or "@" in f"{parsed.host}{parsed.database}":
        raise faulty
    return parsed


@contextmanager
def _explaining_faults(database: Database, url: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise BadInput(
            f"{database.variable} needs a PostgreSQL driver ({error}). Install filterloop[postgres], and write the "
            f"address as {database.example}."
        ) from None
    except Exception as error:  # each driver has types of its own
        cause = str(getattr(error, "orig", error)).partition("\n")[0] or "it did not answer in time"
        kind = BadInput if _REFUSAL.search(cause) else RetryableError
        raise kind(
            f"Cannot use {database.owner}'s database {without_credentials(url)} (see {database.variable}): {cause}"
        ) from None
