"""`filterloop check`, for the block `evaluate`."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout

from filterloop.cli.preflight import require_ready_to_evaluate
from filterloop.config.evaluation_views import suites_of, with_model
from filterloop.config.schema import Config
from filterloop.errors import BadInput
from filterloop.evaluation.arms import differences
from filterloop.evaluation.catalogue import find_programme
from filterloop.evaluation.feasibility import naming
from filterloop.report.text import printable
from filterloop.store.home import Home
from filterloop.store.hub import TINY_MODELS, find_model
from filterloop.store.runs import best_model_of, find_run
from filterloop.tasks.verifiers import find_verifier


def check_evaluation(name: str, config: Config, *, trial: bool, as_json: bool) -> None:
    """For a config that only evaluates."""
    if trial:
        raise BadInput("--trial takes training steps, and this config only evaluates.")
    with redirect_stdout(sys.stderr):
        lines = list(describe_evaluation(config))
    if as_json:
        print(json.dumps({"config": config.model_dump(mode="json")}, indent=1))
    else:
        print(printable("\n".join([*lines, f"{name} is ready for `filterloop evaluate`."])))


def describe_evaluation(config: Config) -> Iterator[str]:
    """Raises BadInput for what cannot work."""
    if not config.evaluate:
        return
    require_ready_to_evaluate(config)
    for title, suite in suites_of(config).items():
        if suite and suite.games:
            with naming(f"The suite {title}"):
                programme = find_programme(suite, Home.locate().downloads)
            yield f"{title}: {len(programme.episodes)} episodes of {', '.join(g.name for g in programme.games)}."
    (baseline, first), *others = config.evaluate.arms.items()
    for title, arm in config.evaluate.arms.items():
        with naming(f"The arm {title}"):
            if arm.run:
                best_model_of(find_run(Home.locate(), arm.run))
            elif (own := with_model(config, arm.model)).model not in TINY_MODELS:
                find_model(own, weights=False)
            find_verifier(arm, config)
    for title, arm in others:
        yield f"{title} differs from {baseline} in {', '.join(differences(arm, first, config)) or 'nothing'}."
