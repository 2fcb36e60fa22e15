"""Short prompts and long answers, with a vLLM server: python benchmarks/overlap.py --vllm PYTHON [--json]

PYTHON has vLLM's CPU build. The server has one core and the trainer another, and both compute in bfloat16. filterloop
runs a whole round with `train.overlap` through the command line, and stock GRPOTrainer then uses the same server. Both
run again with a reward that sleeps for as long as the engine takes to generate.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from filterloop.launch.processes import Process
from filterloop.launch.servers.services import Address, is_healthy
from filterloop.privacy import LOOPBACK_ONLY
from filterloop.records.events import reported_steps
from filterloop.store.home import Home
from filterloop.store.runs import find_run
from own_prefect import own_prefect
from steps.work import LEARNING_RATE, SMOL, Setting, Work, write_model

_HERE = Path(__file__).parent
_WORK = Work(64, 8, 256, "vllm-server")
_RARE_TOKEN = 16
_VALIDATION_SAMPLES = 8
_STOCK_STEPS, _STEPS_WITH_A_SLOW_REWARD = 2, 4
_ON_A_CPU = LOOPBACK_ONLY | {
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_SERVER_DEV_MODE": "1",
    "PYTHONPATH": os.pathsep.join(map(str, (_HERE.parent / "tests/support/vllm_cpu", _HERE))),
    "PATH": os.pathsep.join((os.environ["PATH"], str(Path(sys.executable).parent))),
}


@dataclass(frozen=True)
class Sides:
    """What is needed to start either trainer."""

    python: str
    environment: dict[str, str]
    folder: Path

    def output_of(self, *command: str) -> str:
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, cwd=self.folder)
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout

    def stock_step(self, setting: Setting) -> dict[str, float]:
        given = json.dumps([asdict(_WORK), asdict(replace(setting, steps=_STOCK_STEPS))], default=str)
        return dict(json.loads(self.output_of(self.python, "-m", "steps.served", given).splitlines()[-1]))

    def our_round(self, setting: Setting, *, validates: bool) -> dict[str, Any]:
        for split, numbers in (("train", range(100)), ("validation", range(100, 100 + _VALIDATION_SAMPLES))):
            rows = (json.dumps({"prompt": _WORK.prompt_text(number)}) for number in numbers)
            (self.folder / f"{split}.jsonl").write_text("\n".join(rows))
        (self.folder / "round.json").write_text(json.dumps(self._config(setting, validates=validates)))
        self.output_of(sys.executable, "-P", "-m", "filterloop", "run", "round.json")
        run = find_run(Home(self.folder / "store"))
        stages = [stage for stage in run.summary().stages if stage.round == 0]
        steps = [*reported_steps(Path(next(stage.path for stage in stages if stage.name == "train"))).values()]
        # The first step generates twice, and the last one not at all.
        step = {name: fmean(one[name] for one in steps[1:-1]) for name in steps[1]}
        whole = run.state_before(1).stat().st_mtime - run.state_before(0).stat().st_mtime
        return {
            "step": step["step_seconds"],
            "engine": fmean(one["step_seconds"] * (1 - one["engine_idle"]) for one in steps[1:-1]),
            "update": step["update_seconds"],
            "weight_sync": step["weight_sync_seconds"],
            "completion_tokens": step["generated_tokens"],
            "round": whole,
            "outside_steps": whole - sum(one["step_seconds"] for one in steps),
            "all_weight_syncs": sum(one["weight_sync_seconds"] for one in steps),
            "stages": {stage.name: stage.seconds for stage in stages},
        }

    def _config(self, setting: Setting, *, validates: bool) -> dict[str, Any]:
        sizes = {"steps": setting.steps, "prompts_per_step": 1, "group_size": _WORK.group}
        served = {"engine": "vllm-server", "server": {"url": setting.server}, "overlap": True, "python": self.python}
        return {
            "model": str(setting.model),
            "rounds": 1,
            "data": {"train": "train.jsonl", "validation": "validation.jsonl" if validates else None},
            "prompt": {"max_completion_tokens": _WORK.completion},
            "reward": {"name": f"{_HERE}/steps/reward.py:alternating", "options": {"seconds": setting.reward_seconds}},
            "grading": {"timeout_seconds": 600},
            "train": sizes | served | {"learning_rate": LEARNING_RATE},
            "infer": {"engine": "vllm", "python": self.python},
            "compute": {"device": "cpu", "dtype": "bfloat16"},
        }


@contextmanager
def served(python: str, model: Path, environment: dict[str, str], core: int) -> Iterator[str]:
    address, log = Address.free(), model.with_name("server.log")
    options = "--dtype bfloat16 --enforce-eager --enable-scale-out --logprobs-mode processed_logprobs"
    command = ["taskset", "-c", str(core), python, "-P", "-m", "vllm.entrypoints.openai.api_server", *options.split()]
    command += ["--model", str(model), "--host", address.host, "--port", str(address.port), "--max-model-len", "1024"]
    process = Process(command, environment, log, grace_seconds=5)
    try:
        while not is_healthy(address.url):
            if process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(1)
        yield address.url
    finally:
        process.end()


def measure(sides: Sides, setting: Setting) -> dict[str, Any]:
    ours = _logged(sides.our_round(setting, validates=True))
    stock = _logged(sides.stock_step(setting))
    slow = replace(setting, steps=_STEPS_WITH_A_SLOW_REWARD + 2, reward_seconds=ours["engine"])
    ours_slow, stock_slow = _logged(sides.our_round(slow, validates=False)), _logged(sides.stock_step(slow))
    runs = {"filterloop": ours, "trl": stock, "filterloop, slow reward": ours_slow, "trl, slow reward": stock_slow}
    if any(run["completion_tokens"] < 0.98 * _WORK.group * _WORK.completion for run in runs.values()):
        sys.exit(f"The trainers did not all generate {_WORK} tokens.")
    return {
        "step_over_slower_half": ours["step"] / max(ours["engine"], ours["update"]),
        "step_speedup": stock["step"] / ours["step"],
        "step_speedup_with_a_slow_reward": stock_slow["step"] / ours_slow["step"],
        "share_outside_steps": ours["outside_steps"] / ours["round"],
        "share_in_weight_syncs": ours["all_weight_syncs"] / ours["round"],
        "runs": runs,
    }


def _logged(figures: dict[str, Any]) -> dict[str, Any]:
    print(figures, file=sys.stderr)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", metavar="PYTHON", type=Path, default=_HERE.parent / ".venv-vllm-cpu/bin/python")
    parser.add_argument("--model", default=SMOL, help="a model's name, or tiny for random weights")
    parser.add_argument("--steps", type=int, default=30, help="of the round; three or more")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    python, (servers_core, trainers_core, *_) = str(options.vllm.absolute()), sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {trainers_core})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        write_model(options.model, "cpu", folder / "model", _RARE_TOKEN)
        with own_prefect(Home(folder / "store").subfolder("prefect")) as environment:
            sides = Sides(python, environment | _ON_A_CPU | {"FILTERLOOP_HOME": str(folder / "store")}, folder)
            with served(python, folder / "model", sides.environment, servers_core) as url:
                found = measure(sides, Setting(folder / "model", "cpu", options.steps, url))
    if options.json:
        print(json.dumps(found))
    else:
        print("\n".join(f"{name}: {figure:.3g}" for name, figure in found.items() if name != "runs"))


if __name__ == "__main__":
    main()
