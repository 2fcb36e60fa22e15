"""The checks that run before an evaluation spends any compute."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from filterloop.config.align_defaults import trains_reward_model
from filterloop.config.evaluation import ArmConfig
from filterloop.config.evaluation_views import server_of, suites_of, view_of
from filterloop.config.schema import Config
from filterloop.curriculum.feasibility import require_scorable
from filterloop.errors import BadInput

_THE_LOOPS_SETTING = re.compile(r"(?<![\w/.-])data\.train(?![\w/-]|\.\w)")


@contextmanager
def naming(setting: str) -> Iterator[None]:
    """Prefix errors with `setting`, since a stage does not know which arm or suite it works for."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{setting}: {_THE_LOOPS_SETTING.sub('data', str(error))}") from None


def require_evaluable(config: Config) -> None:
    if not config.evaluate:
        raise BadInput("There is no `evaluate` block. `filterloop init demo-eval` prints an example.")
    _require_distinct_servers(config, config.evaluate.arms)
    for name, suite in suites_of(config).items():
        for arm_name, arm in config.evaluate.arms.items():
            with naming(f"The arm {arm_name} on the suite {name}"):
                view = view_of(config, arm, suite)
                if not (view.reward or (suite and suite.games)):
                    raise BadInput("there is no reward. Give the suite or the config one.")
                if trains_reward_model(view):
                    raise BadInput("its reward is yet to be trained. Name the folder that `filterloop status` gives.")
                require_scorable(view)


def _require_distinct_servers(config: Config, arms: Mapping[str, ArmConfig]) -> None:
    first_with: dict[str | None, tuple[str, str | None]] = {}
    for name, arm in arms.items():
        if server := server_of(config, arm):
            other, url = first_with.setdefault(server.model, (name, server.url))
            if url != server.url:
                raise BadInput(
                    f"The arms {other} and {name} ask two servers for {server.model!r}. In the cache that name stands "
                    "for the weights, so one would get the other's replies. Serve them under different names."
                )
