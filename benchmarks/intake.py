"""Time and peak memory of the intake worker, on word problems of GSM8K's size, at several numbers of rows."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from filterloop.config.loading import load_config
from filterloop.records.intake import Splits
from filterloop.records.jobs import IntakeJob, Job, TinyModelJob

WORDS = ["Ann", "buys", "sells", "apples", "boxes", "each", "week", "twice", "more", "than", "and", "then", "keeps"]


def write_rows(path: Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question, working = (" ".join(rng.choices(WORDS, k=words)) for words in (42, 52))
            print(json.dumps({"question": f"{number}: {question}?", "answer": f"{working}\n#### {number}"}), file=file)


def run_worker(job: Job, folder: Path) -> dict[str, float]:
    folder.mkdir()
    (folder / "job.json").write_text(job.model_dump_json())
    started = time.monotonic()
    worker = subprocess.Popen([sys.executable, "-m", "filterloop.workers", folder / "job.json"], stdout=sys.stderr)
    _, status, usage = os.wait4(worker.pid, 0)
    if status:
        raise SystemExit(f"The {job.kind} worker failed.")
    return {
        "seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gb": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, 2),
    }


def measure(count: int, model: Path, scratch: Path) -> dict[str, float]:
    write_rows(rows := scratch / f"{count}.jsonl", count)
    config = load_config("smoke", [f"data={{train: {rows}, validation: 0.01, test: null}}", "reward=gsm8k"])
    job = IntakeJob(config=config, tokenizer=model, output=scratch / f"splits-{count}")
    cost = run_worker(job, scratch / f"job-{count}")
    return {"rows": count, "set_aside": len(Splits(job.output).report.set_aside), **cost}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--model", type=Path, help="A folder with a tokenizer. Default: that of generated:tiny.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model = options.model or scratch / "model"
        if not options.model:
            run_worker(TinyModelJob(output=model), scratch / "job-model")
        results = [measure(count, model, scratch) for count in options.rows]
    lines = (", ".join(f"{name} {value:,}" for name, value in result.items()) for result in results)
    print(json.dumps({"runs": results}, indent=1) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
