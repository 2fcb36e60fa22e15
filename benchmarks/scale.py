"""The time and memory of scoring and filtering, at two sizes: python benchmarks/scale.py [--json]

It runs what the score and filter stages run, from their input files to their output files, in a process of its own.
Every sample has eight rollouts in the round, and for `adaptive` as many in each of two rounds before.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

from filterloop.config.loading import load_config
from filterloop.curriculum.adaptive.history import scoring_evidence, write_evidence
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.curriculum.policies import policy_of
from filterloop.kernels.curriculum.evidence import quantile_codes
from filterloop.records.ledger import FilterFolder, History, ScoreFolder
from filterloop.records.samples import write_pool
from filterloop.records.stored import write_table

_ROLLOUTS, _STEPS_IN_A_ROUND = 8, 100


def write_inputs(folder: Path, samples: int) -> History:
    rng = np.random.default_rng(0)
    ids = pa.array([f"{number:016x}" for number in np.sort(rng.choice(2**62, samples, replace=False))])
    length, hidden = rng.normal(size=(2, samples))
    categories = {"source": rng.integers(8, size=samples), "column topic": rng.integers(24, size=samples)}
    similarity = Similarity(ids, categories, {"length": quantile_codes(length, 24)})
    similarity.write(folder / "similarity.parquet")
    order = rng.permutation(samples)
    write_pool(folder / "ids.parquet", ids.take(order).to_pylist())

    def rollouts(rows: np.ndarray) -> pa.Table:
        rows = rows.repeat(_ROLLOUTS)
        scores = 1.0 * (rng.logistic(size=len(rows)) < 2 * length[rows] + 3 * hidden[rows])
        steps = np.arange(len(rows)) // _ROLLOUTS * _STEPS_IN_A_ROUND * _ROLLOUTS // len(rows)
        columns = {"sample_id": ids.take(rows), "step": steps, "score": scores}
        return pa.table(columns | {"finish_reason": pa.repeat("stop", len(rows))})

    earlier = (folder / "evidence-0.parquet", folder / "evidence-1.parquet")
    for number, file in enumerate(earlier, 1):
        write_evidence(file, scoring_evidence(rollouts(order), number * _STEPS_IN_A_ROUND, similarity), similarity)
    write_table(folder / "training.parquet", rollouts(order[: samples // 10]))
    write_table(folder / "scoring.parquet", rollouts(order))
    return History(
        similarity=folder / "similarity.parquet",
        evidence=earlier,
        training_rollouts=(folder / "training.parquet",),
        first_step=2 * _STEPS_IN_A_ROUND,
        step=3 * _STEPS_IN_A_ROUND,
    )


def score_and_filter(folder: Path, history: History, policy: str) -> dict[str, float]:
    config = load_config("demo", [f"filter.policy={policy}", "score.plan=fixed"])
    scored, ids, started = ScoreFolder(folder / policy), folder / "ids.parquet", time.perf_counter()
    policy_of(config).write_scores(scored, history, folder / "scoring.parquet", ids, ids)
    policy_of(config).write_decisions(FilterFolder(folder / policy), scored, history.similarity, ids, 0)
    seconds = time.perf_counter() - started
    # Not getrusage, whose peak a process inherits from the one that started it.
    peak_kb = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return {"seconds": seconds, "peak_gb": int(peak_kb.split()[1]) * 1024 / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000, help="the larger number")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    found: dict[str, dict[str, dict[str, float]]] = {"adaptive": {}, "band": {}}
    for size, samples in (("tenth", options.samples // 10), ("whole", options.samples)):
        with tempfile.TemporaryDirectory() as name:
            history = write_inputs(Path(name), samples)
            for policy, sizes in found.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    sizes[size] = process.submit(score_and_filter, Path(name), history, policy).result()
    for sizes in found.values():
        sizes["ratio"] = {name: value / sizes["tenth"][name] for name, value in sizes["whole"].items()}
    if options.json:
        print(json.dumps(found))
        return
    for policy, sizes in found.items():
        whole, ratio = sizes["whole"], sizes["ratio"]
        print(
            f"{policy}: {options.samples:,} samples take {whole['seconds']:.1f} s and {whole['peak_gb']:.2f} GB, "
            f"{ratio['seconds']:.1f} and {ratio['peak_gb']:.1f} times as much as a tenth of them."
        )


if __name__ == "__main__":
    main()
