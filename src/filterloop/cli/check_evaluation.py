"""`filterloop check`, for a config that only evaluates."""

import json
import sys
from contextlib import redirect_stdout

from filterloop.cli.preflight import require_ready_to_evaluate
from filterloop.config.evaluation_views import suites_of
from filterloop.config.schema import Config
from filterloop.errors import BadInput
from filterloop.evaluation.arms import differences
from filterloop.evaluation.feasibility import naming
from filterloop.report.text import printable
from filterloop.store.home import Home
from filterloop.tasks.entrants import find_programme, find_verifier


def check_evaluation(name: str, config: Config, *, trial: bool, as_json: bool) -> None:
    assert config.evaluate
    if trial:
        raise BadInput("--trial takes training steps, and this config only evaluates.")
    lines, (baseline, *others) = [], config.evaluate.arms
    with redirect_stdout(sys.stderr):
        require_ready_to_evaluate(config)
        for title, suite in suites_of(config).items():
            if suite and suite.games:
                with naming(f"The suite {title}"):
                    programme = find_programme(suite, Home.locate())
                lines.append(
                    f"{title}: {len(programme.episodes)} episodes of {', '.join(g.name for g in programme.games)}."
                )
        for title, arm in config.evaluate.arms.items():
            with naming(f"The arm {title}"):
                find_verifier(arm, config)
    for title in others:
        found = differences(config.evaluate.arms[title], config.evaluate.arms[baseline], config)
        lines.append(f"{title} differs from {baseline} in {', '.join(found) or 'nothing'}.")
    if as_json:
        print(json.dumps({"config": config.model_dump(mode="json")}, indent=1))
    else:
        print(printable("\n".join([*lines, f"{name} is ready for `filterloop evaluate`."])))
