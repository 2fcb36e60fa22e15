"""CPU time and peak memory of `filter --rollouts`, on made-up logs in verl's layout and in TRL's."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from intake import WORDS, write_rows

GROUP_SIZE, PROMPTS_PER_STEP, COMPLETION_WORDS = 8, 125, 180
SYSTEM = "You are a helpful assistant."


def steps_of(data: Path, rollouts: int) -> Iterator[list[tuple[str, str, float]]]:
    """Yield each step's question, completion and score for every rollout."""
    rng = random.Random(0)
    rows = [(json.loads(line)["question"], rng.betavariate(0.3, 0.3)) for line in data.read_text().splitlines()]
    completions = [" ".join(rng.choices(WORDS, k=COMPLETION_WORDS)) for _ in range(1000)]
    draws = cycle(rng.sample(rows, len(rows)))
    for _ in range(rollouts // (GROUP_SIZE * PROMPTS_PER_STEP)):
        step = [row for row in islice(draws, PROMPTS_PER_STEP) for _ in range(GROUP_SIZE)]
        yield [(question, rng.choice(completions), float(rng.random() < rate)) for question, rate in step]


def write_verl(folder: Path, step: int, rollouts: list[tuple[str, str, float]]) -> None:
    with (folder / f"{step}.jsonl").open("w") as file:
        for question, completion, score in rollouts:
            prompt = f"system\n{SYSTEM}\nuser\n{question}\nassistant\n"
            row = {"input": prompt, "output": completion, "gts": question.partition(":")[0], "score": 2 * score - 1}
            print(json.dumps(row | {"step": step}), file=file)


def write_trl(folder: Path, step: int, rollouts: list[tuple[str, str, float]]) -> None:
    rows = [
        {
            "step": step,
            "prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": completion}],
            "accuracy_reward": score,
            "advantage": score,
        }
        for question, completion, score in rollouts
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / f"completions_{step:05d}.parquet")


WRITERS = {"verl": write_verl, "trl": write_trl}


def measure(layout: str, data: Path, rollouts: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        for step, made in enumerate(steps_of(data, rollouts), 1):
            WRITERS[layout](Path(name), step, made)
        command = ["filter", str(data), "--rollouts", name, "--out", str(data.with_name("kept.jsonl")), "--json"]
        started = time.monotonic()
        process = subprocess.Popen([sys.executable, "-m", "filterloop", *command], stdout=subprocess.PIPE)
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
    if status:
        raise SystemExit(f"filter failed on {layout}'s logs.")
    return {
        "layout": layout,
        "matched": json.loads(printed)["logs"]["matched"],
        "seconds": round(seconds, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gb": round(usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=1_000_000)
    parser.add_argument("--rows", type=int, default=40_000)
    parser.add_argument("--layouts", nargs="+", choices=list(WRITERS), default=list(WRITERS))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_rows(data := Path(name, "data.jsonl"), options.rows)
        results = [measure(layout, data, options.rollouts) for layout in options.layouts]
    lines = (", ".join(f"{name} {value}" for name, value in result.items()) for result in results)
    print(json.dumps({"runs": results}, indent=1) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
