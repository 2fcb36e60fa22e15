"""`python -m prefect`, for a server whose SQLite transactions wait for each other.

Prefect begins most of them deferred. One that reads and then writes fails at once if another has written in between,
and the server answers 503. Its Python client tries again, but its UI does not.
"""

from contextlib import AbstractAsyncContextManager

from prefect.cli import app
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config
from prefect.settings import get_current_settings
from sqlalchemy.ext.asyncio import AsyncSession, AsyncSessionTransaction


class _ImmediateTransactions(AioSqliteConfiguration):
    def begin_transaction(  # type: ignore[override]
        self, session: AsyncSession, with_for_update: bool = False
    ) -> AbstractAsyncContextManager[AsyncSessionTransaction]:
        return super().begin_transaction(session, with_for_update=True)


if __name__ == "__main__":
    database = get_current_settings().server.database.connection_url
    if database and (url := database.get_secret_value()).startswith("sqlite"):
        set_database_config(_ImmediateTransactions(connection_url=url))
    app()
