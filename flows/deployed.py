"""What the flows that people start have in common."""

import inspect
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import PurePath
from typing import Any, ParamSpec, TypeVar

import coolname.data
from prefect import Flow, Task, get_client
from prefect.client import base
from prefect.context import FlowRunContext
from prefect.runtime import deployment, flow_run

from filterloop.config.loading import split_secrets
from filterloop.errors import BadInput
from filterloop.launch.servers.parameters import as_given, storable
from filterloop.report.text import printable
from filterloop.runtime.ui.logs import keep_run_logs_plain
from filterloop.store.runs import run_name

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
        """Prefect stores these when the flow is called from Python."""
        return storable(super().serialize_parameters(parameters))


def deployed_flow(name: str) -> Callable[[Callable[P, T]], Flow[P, T]]:
    """The function's `Args` become the explanations in the UI's run form."""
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
    """Followed by the name that the commands take."""
    return printable(f"{subject} {run_name(flow_run.id)}")


def _telling_name() -> str:
    given, name = flow_run.parameters, run_name(flow_run.id)
    source = PurePath(str(given.get("config") or given.get("out") or "run")).name.removesuffix(".yaml")
    subject = f"{run_name(given['resume'])} resumed as" if given.get("resume") else source
    # Only a deployment's run can be given a name.
    return named(_title(subject, (flow_run.name or "").removesuffix(f" {name}") if deployment.id else ""))


def _title(subject: str, called: str) -> str:
    """What the run's user has called it, or else what it works on. Prefect does not record who chose a name."""
    adjective, _, animal = called.partition("-")
    is_from_the_server = adjective in _words("adj_any") and animal in _words("subj")
    if not (is_from_the_server or _SUGGESTED_BY_THE_FORM.fullmatch(called)):
        return called or subject
    # A name such as tiny-llama could be either's.
    return f"{subject} {called}" if adjective in _ALSO_TYPED_BY_PEOPLE else subject


def _words(kind: str) -> set[str]:
    """Those of one of the lists from which Prefect's server makes up names."""
    entry = _WORD_LISTS[kind]
    return {*entry.get("words", ()), *(word for part in entry.get("lists", ()) for word in _words(part))}


# MERGED: Asking a busy Prefect server again without a long pause.
_SOONER: dict[float, float] = {2: 0.1, 4: 0.5}


@cache
def shorten_first_pauses() -> None:
    """On SQLite, the server refuses a write that meets another, as a round's start often does. The other takes
    milliseconds, but the client pauses for 2, 4, 8… seconds, and has no setting for that."""
    if with_jitter := vars(base).get("clamped_poisson_interval"):
        vars(base)["clamped_poisson_interval"] = lambda pause, jitter: with_jitter(_SOONER.get(pause, pause), jitter)


# MERGED: Subflows under Prefect's Retry and Resume.
def never_reuse_earlier_attempts(subflow: Flow[..., Any]) -> None:
    """Prefect matches a retry's subflows to the earlier ones by their count, and 3.7 then asks those for results that
    we do not store. Counting on from a fresh number gives each attempt its own, whose stages are found in our cache."""
    context = FlowRunContext.get()
    # Resume does not raise Prefect's count of attempts, so a deployment's run may be a later one at any count.
    if context and context.flow_run and (context.flow_run.deployment_id or context.flow_run.run_count > 1):
        context.task_run_dynamic_keys[Task(fn=subflow.fn).task_key] = time.time_ns()
