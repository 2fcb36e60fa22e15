"""A finished run whose rollouts are drawn at random. Its scores and decisions are made by the loop's own code."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa

from filterloop.config.loading import load_config, save_config
from filterloop.curriculum.evaluation import evaluate
from filterloop.curriculum.policies import policy_of
from filterloop.curriculum.rules import count_dropped
from filterloop.records.checkpoints import TrainFolder, TrainReport
from filterloop.records.compute import Compute
from filterloop.records.intake import IntakeReport, Splits
from filterloop.records.ledger import FilterFolder, History, ScoreFolder
from filterloop.records.rollouts import ROLLOUT_SCHEMA
from filterloop.records.samples import Sample, write_pool, write_samples
from filterloop.records.stored import read_table, write_table
from filterloop.records.summary import Best, RoundSummary, RunSummary, StageSummary
from filterloop.store.runs import RunFolder

ROLLOUTS = 4
_VALIDATION_SAMPLES = 200
_SECONDS = {"intake": 40, "baseline": 90, "train": 1500, "infer": 600, "score": 4, "filter": 3}


def write_run(
    home: Path,
    name: str,
    samples: Sequence[Sample],
    completions: Callable[[int], Sequence[str]],
    rounds: int,
    overrides: Sequence[str] = (),
    seed: int = 0,
) -> RunFolder:
    """`completions` gives that many texts."""
    band = "filter={policy: band, high: 0.95}", "score={over: all, rollouts: 4, temperature: 1}"
    config = load_config("demo-video", [f"rounds={rounds}", *band, *overrides])
    run, rng, stages = RunFolder(home / "runs" / name), np.random.default_rng(seed), []
    ids, held_out = pa.array([one.id for one in samples]), pa.array([f"v{n}" for n in range(_VALIDATION_SAMPLES)])
    ease = 2 * rng.normal(size=max(len(ids), len(held_out))) - 1.5

    def stage(number: int | None, kind: str) -> Path:
        (folder := home / "stages" / f"{kind}-{name}{number}-00000000").mkdir(parents=True)
        stages.append(StageSummary(round=number, name=kind, state="computed", path=str(folder), seconds=_SECONDS[kind]))
        return folder

    def rollouts(among: pa.Array, set_name: str, skill: float) -> pa.Table:
        rows = np.arange(len(among)).repeat(ROLLOUTS)
        alike = {"set": set_name, "source": pa.scalar(None, pa.string()), "finish_reason": "stop"}
        columns = {column: pa.repeat(value, len(rows)) for column, value in alike.items()}
        columns |= {"sample_id": among.take(rows), "text": completions(len(rows)), "error": columns["source"]}
        return pa.table(columns | {"score": 1.0 * (rng.logistic(size=len(rows)) < ease[rows] + skill)})

    def validate(folder: Path, skill: float) -> float | None:
        write_table(folder / "validation.parquet", rollouts(held_out, "validation", skill))
        return evaluate(folder / "validation.parquet").score

    splits = Splits(stage(None, "intake"))
    write_samples(splits.file("train"), samples)
    write_pool(splits.first_pool, ids)
    counts = {"train": len(ids), "validation": {"validation": len(held_out)}, "test": 0}
    IntakeReport(**counts, set_aside=[], warnings=[], longest_prompt_tokens=0, example_prompt="").write(
        splits.report_file
    )
    baseline, rows, pool = validate(stage(None, "baseline"), 0), [], len(ids)
    for number in range(rounds):
        trained, inferred = TrainFolder(stage(number, "train")), stage(number, "infer")
        scored, filtered = ScoreFolder(stage(number, "score")), FilterFolder(stage(number, "filter"))
        write_table(trained.rollouts(1), _as_one_step(rollouts(ids[: len(ids) // 10 + 1], "train", 0.7 * number)))
        TrainReport(steps=1, saved_steps=[1], skipped_groups=0, shared_prompt=True).write(trained.report_file)
        write_table(scoring := inferred / "train.parquet", rollouts(ids, "train", 0.7 * (number + 1)))
        history = History(training_rollouts=trained.all_rollouts())
        policy_of(config).write_scores(scored, history, scoring, splits.first_pool, splits.first_pool)
        policy_of(config).write_decisions(filtered, scored, None, splits.first_pool, seed)
        decisions = read_table(filtered.decisions).to_pandas()
        rows.append(
            RoundSummary(
                round=number,
                pool=pool,
                kept=(pool := int(decisions["kept"].sum())),
                dropped=count_dropped(decisions),
                validation=validate(inferred, 0.7 * (number + 1)),
                validation_sets={},
                validation_sources={},
                accepted=True,
                path=str(trained.weights(1)),
                training=Compute(generated_tokens=1000, trained_tokens=500, device_seconds=_SECONDS["train"]),
                scoring=Compute(generated_tokens=400, device_seconds=_SECONDS["infer"]),
            )
        )
    save_config(config, run.config)
    RunSummary(
        run=name,
        config="synthetic",
        state="completed",
        started=datetime.now(UTC).isoformat(),
        baseline=baseline,
        rounds=rows,
        best=Best(round=rounds - 1, validation=rows[-1].validation, path=rows[-1].path),
        stages=stages,
    ).write(run.summary_file)
    return run


def _as_one_step(rollouts: pa.Table) -> pa.Table:
    """Add the columns that training's rollouts have besides."""
    count = len(rollouts)
    more = {"step": np.zeros(count, np.int32), "index": np.arange(count, dtype=np.int32) % ROLLOUTS}
    more |= {"reward": rollouts["score"], "completion_tokens": np.full(count, 8, np.int32)}
    whole = pa.table(dict(zip(rollouts.column_names, rollouts.columns, strict=True)) | more)
    return pa.concat_tables([ROLLOUT_SCHEMA.empty_table(), whole], promote_options="default")
