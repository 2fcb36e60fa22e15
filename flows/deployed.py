"""What the flows that people start have in common."""

import re
from collections.abc import Callable
from pathlib import PurePath
from typing import ParamSpec, TypeVar

from prefect import Flow, flow
from prefect.runtime import flow_run

from filterloop.report.text import printable
from filterloop.report.watching.run_logs import keep_run_logs_plain
from filterloop.store.runs import run_name

P = ParamSpec("P")
T = TypeVar("T")
# Letters of any alphabet: the UI's form suggests Tasty-Vicuña.
_MADE_UP_BY_PREFECT = re.compile(r"[^\W\d_]+-[^\W\d_]+")


def deployed_flow(name: str) -> Callable[[Callable[P, T]], Flow[P, T]]:
    """The function's `Args` become the explanations in the UI's run form."""
    keep_run_logs_plain()
    return flow(name=name, flow_run_name=_telling_name, persist_result=False)


def named(subject: str) -> str:
    """Followed by the name that the commands take."""
    return printable(f"{subject} {run_name(flow_run.id)}")


def _telling_name() -> str:
    """What the run works on, or what its user has called it."""
    given, called, name = flow_run.parameters, flow_run.name or "", run_name(flow_run.id)
    if called and not _MADE_UP_BY_PREFECT.fullmatch(called):
        return named(called.removesuffix(f" {name}"))
    source = PurePath(str(given.get("config") or given.get("out") or "run")).name.removesuffix(".yaml")
    subject = f"{run_name(given['resume'])} resumed as" if given.get("resume") else source
    return named(subject)
