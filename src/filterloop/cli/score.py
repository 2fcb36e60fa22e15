"""`filterloop score`: its flow, in this process."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from filterloop.api.check.preflight import require_data_files, require_reward_models
from filterloop.cli.flow_runs import running_flows
from filterloop.curriculum.feasibility import require_scorable
from filterloop.imports import quick_imports
from filterloop.records.summary import RunSummary
from filterloop.report.tables import print_scores, require_writable, write_scores
from filterloop.runtime.request import Request
from filterloop.store.relocation import open_home


def score_config(config: str, overrides: Sequence[str], out: Path | None, rerun: bool, as_json: bool) -> None:
    home = open_home()
    with redirect_stdout(sys.stderr):
        settings = Request.to_score(config, overrides).resolve(home).config
        require_scorable(settings)
        require_data_files(settings)
        require_reward_models(settings)
    if out:
        require_writable(out, settings)
    with running_flows(home) as get_ready:
        with quick_imports():
            from filterloop.flows.score import score_samples

        get_ready()
        summary = RunSummary.model_validate(score_samples(config, list(overrides), rerun))
    if out and summary.scores:
        write_scores(Path(summary.scores), out)
    print_scores(summary, out, as_json=as_json)
