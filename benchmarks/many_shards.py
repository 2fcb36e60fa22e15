"""What many samples and shards cost the orchestrator and Prefect: python benchmarks/many_shards.py [--json]

It runs `filterloop score smoke` on the CPU against a real Prefect server, on a tenth of the samples and on all of them,
with real shards and the tiny model. While inference runs, it reads the orchestrator's memory, and times the requests
from which Prefect's UI draws a flow run's page. With 64 shards it needs about 8 GB.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil

from filterloop.records.stored import read_table
from filterloop.records.summary import RunSummary
from filterloop.store.home import Home
from filterloop.store.runs import all_runs
from own_prefect import own_prefect

_SECONDS_BETWEEN_PAGES = 10


def load_page(api: httpx.Client, flow_run: str) -> dict[str, float]:
    started, of_run = time.perf_counter(), {"id": {"any_": [flow_run]}}
    api.get(f"/flow_runs/{flow_run}").raise_for_status()
    api.get(f"/flow_runs/{flow_run}/graph-v2").raise_for_status()
    api.post("/logs/filter", json={"logs": {"flow_run_id": of_run["id"]}}).raise_for_status()
    tasks = api.post("/task_runs/filter", json={"flow_runs": of_run}).raise_for_status().json()
    return {"seconds": time.perf_counter() - started, "tasks": len(tasks)}


def latest_summary(home: Home) -> RunSummary | None:
    return next((run.summary() for run in all_runs(home)), None)


def measure(samples: int, shards: int, home: Home, environment: dict[str, str], api: httpx.Client) -> dict[str, Any]:
    settings = [f"data.train=generated:timeline:{samples}", f"infer.shards={shards}", "infer.chunk_size=16"]
    command = [sys.executable, "-P", "-m", "filterloop", "score", "smoke", "--set=compute.device=cpu"]
    memory, pages, next_page = [], [], 0.0
    with (home.subfolder("logs") / "output").open("w+") as output:
        run = psutil.Popen(
            [*command, *(f"--set={setting}" for setting in settings)],
            env=environment | {"FILTERLOOP_HOME": str(home.folder)},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        while run.poll() is None:
            summary = latest_summary(home)
            if summary and [(stage.name, stage.state) for stage in summary.stages[-1:]] == [("baseline", "running")]:
                with suppress(psutil.NoSuchProcess):
                    memory.append(run.memory_info().rss / 1e6)
                if summary.flow_run and time.monotonic() > next_page:
                    pages.append(load_page(api, summary.flow_run))
                    next_page = time.monotonic() + _SECONDS_BETWEEN_PAGES
            time.sleep(0.1)
        output.seek(0)
        if run.returncode:
            sys.exit(output.read())
    summary = latest_summary(home)
    assert summary
    [stage] = (stage for stage in summary.stages if stage.name == "baseline")
    scored = read_table(Path(stage.path or "", "train.parquet"), ["sample_id"])["sample_id"]
    return {
        "samples": samples,
        "samples_scored": len(scored.unique()),
        "shards": len(list(Path(stage.path or "").glob("jobs/shard-*"))),
        "inference_seconds": stage.seconds,
        "megabytes_at_start": memory[0],
        "megabytes_at_peak": max(memory),
        "tasks_in_prefect": max(page["tasks"] for page in pages),
        "median_page_seconds": median(page["seconds"] for page in pages),
        "slowest_page_seconds": max(page["seconds"] for page in pages),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--shards", type=int, default=64)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        own_prefect(Path(scratch, "prefect")) as environment,
        httpx.Client(base_url=environment["PREFECT_API_URL"], trust_env=False, timeout=120) as api,
    ):
        print(f"Prefect UI: {environment['PREFECT_API_URL'].removesuffix('/api')}", file=sys.stderr, flush=True)
        few, many = (
            measure(count, options.shards, Home(Path(scratch, str(count)).resolve()), environment, api)
            for count in (options.samples // 10, options.samples)
        )
    growth = many["megabytes_at_peak"] / few["megabytes_at_peak"]
    if options.json:
        print(json.dumps({"memory_growth": growth, "runs": [few, many]}))
        return
    for key in few:
        print(f"{key.replace('_', ' '):22} {few[key]:10.6g} {many[key]:10.6g}")
    print(f"Ten times the samples take {growth:.2f} times the memory.")


if __name__ == "__main__":
    main()
