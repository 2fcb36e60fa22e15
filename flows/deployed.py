"""What the flows that people start have in common."""

import inspect
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import PurePath
from typing import Any, ParamSpec, TypeVar

import coolname.data
from prefect import Flow, get_client
from prefect.context import FlowRunContext
from prefect.runtime import deployment, flow_run

from filterloop.config.loading import split_secrets
from filterloop.errors import BadInput
from filterloop.launch.servers.parameters import as_given, storable
from filterloop.report.text import printable
from filterloop.runtime.ui.logs import keep_run_logs_plain
from filterloop.store.runs import RUN_ID, run_name

P = ParamSpec("P")
T = TypeVar("T")
_WORD_LISTS: dict[str, Any] = coolname.data.config
# The UI's form suggests one of these adjectives and a short animal, such as Tasty-Vicuña.
_SUGGESTED_BY_THE_FORM = re.compile(
    r"(Awesome|Ergonomic|Fantastic|Generic|Gorgeous|Handcrafted|Handmade|Incredible|Intelligent|Licensed|Practical"
    r"|Refined|Rustic|Sleek|Small|Tasty|Unbranded)-[A-Z]\D{1,5}"
)
_ALSO_TYPED_BY_PEOPLE = {"Generic", "Refined", "Small", *_WORD_LISTS["size"]["words"]}


class _DeployedFlow(Flow[P, T]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Remove secrets from the parameters, which Prefect stores when the flow is called from Python."""
        return storable(super().serialize_parameters(parameters))


def deployed_flow(name: str) -> Callable[[Callable[P, T]], Flow[P, T]]:
    """Make a function a deployable flow. Its docstring's `Args` become the explanations in the UI's run form."""
    keep_run_logs_plain()

    def decorate(function: Callable[P, T]) -> Flow[P, T]:
        @wraps(function)
        def keeping_secrets(*arguments: P.args, **keywords: P.kwargs) -> T:
            call = inspect.signature(function).bind(*arguments, **keywords)
            _clean_stored_parameters()
            call.arguments = as_given(flow_run.id, call.arguments)
            if overrides := call.arguments.get("overrides"):
                call.arguments["overrides"] = [_with_secrets_exported(override) for override in overrides]
            return function(*call.args, **call.kwargs)

        return _DeployedFlow(keeping_secrets, name=name, flow_run_name=_telling_name, persist_result=False)

    return decorate


def _clean_stored_parameters() -> None:
    """A server that is not ours has stored a deployment's parameters as they were typed."""
    context = FlowRunContext.get()
    if context and (run := context.flow_run) and (cleaned := storable(run.parameters)) != run.parameters:
        get_client(sync_client=True).update_flow_run(run.id, parameters=cleaned)


def _with_secrets_exported(override: str) -> str:
    """A subflow's parameters are stored too. A faulty override is left for the flow to explain."""
    with suppress(BadInput):
        [override], secrets = split_secrets([override])
        os.environ.update(secrets)
    return override


def named(subject: str) -> str:
    """Return a flow run's title: the subject, followed by the run's id that the commands take."""
    return printable(f"{subject} {run_name(flow_run.id)}")


def _telling_name() -> str:
    given, name = flow_run.parameters, run_name(flow_run.id)
    source = PurePath(str(given.get("config") or given.get("out") or "run")).name.removesuffix(".yaml")
    if earlier := given.get("resume"):
        source = f"{run_name(earlier) if RUN_ID.fullmatch(run_name(earlier)) else earlier} resumed as"
    subject = given.get("name") or source
    # Only a deployment's run can be given a name.
    return named(_title(subject, (flow_run.name or "").removesuffix(f" {name}") if deployment.id else ""))


def _title(subject: str, called: str) -> str:
    """Return the user's name for the run, or else its subject. Prefect does not record who chose a name."""
    adjective, _, animal = called.partition("-")
    is_from_the_server = adjective in _words("adj_any") and animal in _words("subj")
    if not (is_from_the_server or _SUGGESTED_BY_THE_FORM.fullmatch(called)):
        return called or subject
    # A name such as tiny-llama could be either's.
    return f"{subject} {called}" if adjective in _ALSO_TYPED_BY_PEOPLE else subject


def _words(kind: str) -> set[str]:
    """Return the words in one of the lists from which Prefect's server makes up names."""
    entry = _WORD_LISTS[kind]
    return {*entry.get("words", ()), *(word for part in entry.get("lists", ()) for word in _words(part))}
