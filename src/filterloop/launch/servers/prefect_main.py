"""`python -m prefect`, for a server that neither refuses nor undoes what a person does, and stores no secret."""

from contextlib import AbstractAsyncContextManager
from typing import Any

import prefect.server.models  # Prefect's policies cannot be imported before it.
from prefect.cli import app
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import provide_database_interface, set_database_config
from prefect.server.orchestration.core_policy import CoreFlowPolicy
from prefect.server.orchestration.dependencies import temporary_flow_policy
from prefect.server.orchestration.rules import FlowRunOrchestrationRule
from prefect.server.schemas.core import FlowRun
from prefect.server.schemas.sorting import ArtifactSort
from prefect.server.schemas.states import State, StateType
from prefect.settings import get_current_settings
from sqlalchemy.ext.asyncio import AsyncSession, AsyncSessionTransaction

_create_flow_run: Any = prefect.server.models.flow_runs.create_flow_run
_as_sql_sort = ArtifactSort.as_sql_sort


class _ImmediateTransactions(AioSqliteConfiguration):
    """Prefect begins most transactions deferred, and one of those fails at once if it meets another's write.

    The server then answers 503, on which Prefect's Python client tries again, but its UI does not.
    """

    def begin_transaction(  # type: ignore[override]
        self, session: AsyncSession, with_for_update: bool = False
    ) -> AbstractAsyncContextManager[AsyncSessionTransaction]:
        return super().begin_transaction(session, with_for_update=True)


class _KeepRetry(FlowRunOrchestrationRule):
    """A worker reports a process's crash twice, seconds apart. The second report would undo a Retry in between."""

    FROM_STATES = {StateType.SCHEDULED}  # noqa: RUF012 (Prefect declares it so)
    TO_STATES = {StateType.CRASHED}  # noqa: RUF012 (Prefect declares it so)

    async def before_transition(self, initial_state: State | None, proposed_state: State | None, context: Any) -> None:
        if proposed_state and (proposed_state.message or "").startswith("Flow run infrastructure exited"):
            await self.abort_transition("That crash is of an earlier attempt.")


class _FlowPolicy(CoreFlowPolicy):
    @staticmethod
    def priority() -> list[Any]:
        return [_KeepRetry, *CoreFlowPolicy.priority()]


async def _create_without_secrets(session: AsyncSession, flow_run: FlowRun, **options: Any) -> Any:
    """The form and `prefect deployment run` send parameters as they are typed, long before a flow sees them."""
    if not flow_run.deployment_id:
        return await _create_flow_run(session=session, flow_run=flow_run, **options)
    # Imported late, so that the server of a single run starts no slower.
    from filterloop.launch.servers.parameters import hold, storable

    given, flow_run.parameters = flow_run.parameters, storable(flow_run.parameters)
    created = await _create_flow_run(session=session, flow_run=flow_run, **options)
    if given != flow_run.parameters:
        hold(created.id, given)
    return created


def _artifact_order(sort: ArtifactSort) -> Any:
    """A run's page asks for its artifacts by id, which is random. It gets them in the order of their creation."""
    if sort is ArtifactSort.ID_DESC:
        return [provide_database_interface().Artifact.created.asc(), *_as_sql_sort(sort)]
    return _as_sql_sort(sort)


if __name__ == "__main__":
    ArtifactSort.as_sql_sort = _artifact_order  # type: ignore[method-assign,assignment]
    prefect.server.models.flow_runs.create_flow_run = _create_without_secrets
    database = get_current_settings().server.database.connection_url
    if database and (url := database.get_secret_value()).startswith("sqlite"):
        set_database_config(_ImmediateTransactions(connection_url=url))
    with temporary_flow_policy(_FlowPolicy):
        app()
