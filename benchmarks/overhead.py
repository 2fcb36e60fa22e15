"""The time that is not the model's: python benchmarks/overhead.py [--device cuda] [--vllm PYTHON] [--json]

It runs five rounds of `smoke` through the command line, against a real Prefect server that is already up:
once in an empty store, and then again from the cache.

A round lasts from one saved state of the loop to the next. Its model work is the device time that the workers record
for training and scoring. The start of vLLM's engine, which loads the model and warms up, is given apart. All the rest
counts as orchestration, which also holds the trainer's loading, saving and validating of the tiny model. Workers are
forked, so torch is imported only once. One that cannot be forked imports it in each stage, and that is given apart too.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from filterloop.records.summary import RunSummary, StageSummary
from filterloop.store.home import Home
from filterloop.store.runs import RunFolder, find_run
from own_prefect import own_prefect

_ROUNDS = 5
_VLLM_START = re.compile(r"vLLM loaded the model and warmed up in (\S+) s")
_RUN = ["-m", "filterloop", "run", "smoke", f"--set=rounds={_ROUNDS}"]


def seconds_of(arguments: list[str], environment: dict[str, str], repeats: int = 1) -> float:
    """The median, from starting Python to its exit."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-P", *arguments], env=environment, capture_output=True, text=True)
        times.append(time.perf_counter() - started)
        if done.returncode:
            sys.exit(done.stderr)
    return median(times)


def require_every_stage(summary: RunSummary, state: str) -> None:
    if len(summary.rounds) != _ROUNDS or any(stage.state != state for stage in summary.stages):
        sys.exit(f"The run should have had {_ROUNDS} rounds, with every stage {state}.")


def vllm_start_seconds(stage: StageSummary) -> float:
    """The quickest worker's, since they start side by side."""
    logs = Path(stage.path).glob("jobs/*/worker.log") if stage.path else ()
    return min((float(seconds) for log in logs for seconds in _VLLM_START.findall(log.read_text())), default=0)


def split_rounds(run: RunFolder) -> list[dict[str, float]]:
    moments = [run.state_before(number).stat().st_mtime for number in range(_ROUNDS + 1)]
    summary, rounds = run.summary(), []
    for row, (start, end) in zip(summary.rounds, pairwise(moments), strict=True):
        assert row.training
        assert row.scoring
        model = (row.training + row.scoring).device_seconds
        vllm = sum(vllm_start_seconds(stage) for stage in summary.stages if stage.round == row.round)
        rest = end - start - model - vllm
        rounds.append({"model_seconds": model, "vllm_start_seconds": vllm, "orchestration_seconds": rest})
    return rounds


def measure(home: Home, environment: dict[str, str], settings: list[str], repeats: int) -> dict[str, Any]:
    run = [*_RUN, *(f"--set={setting}" for setting in settings)]
    computed_seconds = seconds_of(run, environment)
    computed = find_run(home)
    require_every_stage(computed.summary(), "computed")
    cached_seconds = seconds_of(run, environment, repeats)
    require_every_stage(find_run(home).summary(), "cached")
    rounds = split_rounds(computed)
    importing = "from filterloop.workers.main import exit_now, import_worker; import_worker({!r}); exit_now(0)"
    return {
        "help_seconds": seconds_of(["-m", "filterloop", "--help"], environment, repeats),
        "cached_run_seconds": cached_seconds,
        "orchestration_seconds_per_round": max(one["orchestration_seconds"] for one in rounds),
        "vllm_start_seconds_per_round": median(one["vllm_start_seconds"] for one in rounds),
        "computed_run_seconds": computed_seconds,
        "rounds": rounds,
        "worker_import_seconds": {
            kind: seconds_of(["-c", importing.format(kind)], environment, repeats) for kind in ("train", "infer")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="of all but the computed run")
    parser.add_argument("--device", default="cpu", help="as compute.device")
    parser.add_argument("--vllm", metavar="PYTHON", help="train and infer with this interpreter's vLLM")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    settings = [f"compute.device={options.device}"]
    if options.vllm:
        settings += [
            f"{stage}.{key}" for stage in ("train", "infer") for key in ("engine=vllm", f"python={options.vllm}")
        ]
    with tempfile.TemporaryDirectory() as scratch:
        home = Home(Path(scratch).resolve())
        with own_prefect(home.subfolder("prefect")) as environment:
            found = measure(home, environment | {"FILTERLOOP_HOME": str(home.folder)}, settings, options.repeats)
    if options.vllm and not found["vllm_start_seconds_per_round"]:
        sys.exit("No worker's log says how long vLLM took to start.")
    if options.json:
        print(json.dumps(found))
        return
    imports = found["worker_import_seconds"]
    print(
        f"filterloop --help: {found['help_seconds']:.2f} s.\n"
        f"{_ROUNDS} rounds: {found['computed_run_seconds']:.1f} s computed, "
        f"{found['cached_run_seconds']:.1f} s cached.\n"
        f"Orchestration in the slowest round: at most {found['orchestration_seconds_per_round']:.1f} s.\n"
        f"Starting vLLM's engines, in a round: {found['vllm_start_seconds_per_round']:.1f} s.\n"
        f"A worker that is not forked also imports for {imports['train']:.1f} s to train, "
        f"and {imports['infer']:.1f} s to infer."
    )


if __name__ == "__main__":
    main()
