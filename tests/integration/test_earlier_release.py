"""A store that an earlier release wrote, opened by this one. Only the public commands are used, for both."""

import io
import json
import os
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from common import REPOSITORY, write_jsonl
from reports import embedded
from shell import Result, Shell

pytestmark = pytest.mark.loop

RELEASE = "12711c4"
LOOPS = ("finished", "failed lora", "align")
TRAINS = ("sft", "reward_model", "prm", "train")

REWARD = """
import os, sys, zlib
from pathlib import Path

def grade(completions, id):
    folder = Path(__file__).parent
    with (folder / "graded-by.txt").open("a") as file:
        print(sys.modules["filterloop"].__file__, file=file)
    if len(completions) == 5 and os.access(folder / "fragile", os.F_OK):
        (folder / "fragile").rename(folder / "broken")
    if os.access(folder / "broken", os.F_OK):
        raise RuntimeError("the grader is away")
    return [zlib.crc32(f"{name}{text}".encode()) % 100 / 100 for name, text in zip(id, completions)]
"""
COMMON = """
model: generated:tiny
prompt: {max_completion_tokens: 4}
infer: {engine: transformers, shards: 1}
"""
TRAINING = """
rounds: 1
train: {steps: 2, prompts_per_step: 2, group_size: 2, learning_rate: 1e-3}
"""
CONFIGS = {
    "loop.yaml": TRAINING
    + """
reward: reward.py:grade
data: {train: train.jsonl, validation: validation.jsonl, test: test.jsonl}
filter: {policy: adaptive, min_samples: 1}
""",
    # Only round 1 has the groups of five that break a fragile reward.
    "lora.yaml": """
extends: loop.yaml
rounds: 2
train: {lora: {}}
per_round: {1: {train.group_size: 5}}
filter: {policy: none}
baseline: {enabled: false}
test: {enabled: false}
""",
    "align.yaml": TRAINING
    + """
align:
  preferences: pairs.jsonl
  evaluated_prompts: 2
  sft: {epochs: 1, batch_size: 8}
  reward_model: {epochs: 1, batch_size: 8}
filter: {policy: none, min_samples: 1}
baseline: {enabled: false}
test: {enabled: false}
""",
    "evaluate.yaml": """
evaluate:
  suites: {spans: {data: test.jsonl, reward: "reward.py:grade"}}
  arms: {greedy: {}, random: {strategy: random, n: 2}}
""",
}


class EarlierShell(Shell):
    def command(self, *arguments, program):
        """The installed script names today's entry point."""
        return [self.python, "-P", "-m", program, *map(str, arguments)]


@dataclass
class Store:
    earlier: Shell
    now: Shell
    results: dict[str, Result]

    @property
    def runs(self):
        return {kind: result.json["run"] for kind, result in self.results.items()}


def unpack_release(folder):
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        give_up = pytest.fail if "GITHUB_ACTIONS" in os.environ else pytest.skip
        give_up(f"needs commit {RELEASE}: run `git fetch --unshallow` ({archive.stderr.decode().strip()})")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="tar")
    return folder / "src"


def write_project(folder):
    (folder / "reward.py").write_text(REWARD)
    for name, settings in CONFIGS.items():
        (folder / name).write_text(COMMON + settings)
    for split, numbers in {"train": range(8), "validation": range(10, 13), "test": range(20, 23)}.items():
        rows = [{"id": f"{split}-{n}", "prompt": f"When is {n} to {n + 2}?", "answer": n} for n in numbers]
        write_jsonl(folder / f"{split}.jsonl", rows)
    pairs = [{"prompt": f"When is {n}?", "chosen": f"{n} to 30", "rejected": "0"} for n in range(20)]
    write_jsonl(folder / "pairs.jsonl", pairs)


def graded_by(shell):
    """The packages that the workers have run since the last call."""
    notes = shell.folder / "graded-by.txt"
    packages = {Path(line).parent for line in notes.read_text().splitlines()}
    notes.unlink()
    return packages


@pytest.fixture(scope="module")
def store(tmp_path_factory, prefect_server):
    source = unpack_release(tmp_path_factory.mktemp("release"))
    write_project(folder := tmp_path_factory.mktemp("project"))
    earlier = EarlierShell(folder, prefect_server | {"PYTHONPATH": str(source)})
    results = {
        "finished": earlier.run("loop.yaml"),
        "align": earlier("align", "align.yaml", "--json"),
    }
    earlier("evaluate", "evaluate.yaml")
    results["evaluate"] = earlier("status", "--json")
    (folder / "fragile").touch()
    results["failed lora"] = failed = earlier.run("lora.yaml", status=1)
    (folder / "broken").unlink()
    assert (len(failed.json["rounds"]), failed.stages("failed")) == (1, [(1, "train")])
    assert graded_by(earlier) == {source / "filterloop"}
    assert str(source / "filterloop") in earlier("status", "nothing", "--traceback", status=1).stderr
    return Store(earlier, Shell(folder, prefect_server), results)


def without_additions(now, earlier):
    """A later release may add fields."""
    if isinstance(now, dict) and isinstance(earlier, dict):
        return {name: without_additions(value, earlier[name]) for name, value in now.items() if name in earlier}
    if isinstance(now, list) and isinstance(earlier, list) and len(now) == len(earlier):
        return list(map(without_additions, now, earlier))
    return now


def assert_same(store, ask):
    earlier, now = ask(store.earlier), ask(store.now)
    assert without_additions(now, earlier) == earlier
    return earlier


@pytest.mark.parametrize("kind", [*LOOPS, "evaluate"])
def test_status_is_the_same(store, kind):
    summary = assert_same(store, lambda shell: shell("status", store.runs[kind], "--json").json)
    assert summary["state"] == ("failed" if kind == "failed lora" else "completed")


@pytest.mark.parametrize("kind", LOOPS)
def test_why_is_the_same(store, kind):
    sample = pq.read_table(store.results[kind].folder(None, "intake") / "pool.parquet")["id"][0].as_py()
    history = assert_same(store, lambda shell: shell("why", sample, store.runs[kind], "--json").json)
    assert history["rounds"]


@pytest.mark.parametrize("kind", [*LOOPS, "evaluate"])
def test_the_report_holds_the_same_data(store, kind):
    def report(shell):
        written = shell("report", store.runs[kind], "--json").json
        return written["left_out"], Path(written["path"]).read_text()

    def samples(page):
        table = embedded(page, "sample")
        return {name: table[name] for name in ("ids", "prompts", "answers", "rounds", "inPool", "details")}

    def plotted(page):
        figures = [figure for views in embedded(page, "figure").values() for figure in views]
        axes = [trace.get(axis) or [] for figure in figures for trace in figure["data"] for axis in "xy"]
        return {json.dumps(values) for values in axes if any(isinstance(value, float) for value in values)}

    (left_out_earlier, earlier), (left_out_now, now) = report(store.earlier), report(store.now)
    assert left_out_now == left_out_earlier == []
    assert plotted(now) >= plotted(earlier) != set()
    if kind in LOOPS:
        assert without_additions(samples(now), samples(earlier)) == samples(earlier)


@pytest.mark.parametrize("kind", ["finished", "align"])
def test_rollouts_count_from_one_although_their_files_count_from_zero(store, kind):
    stored = pq.read_table(store.results[kind].folder(0, "train") / "rollouts").to_pylist()
    shown = store.now("rollouts", store.runs[kind], "--json").json
    assert [(one["step"] - 1, one["completion"]) for one in shown["rollouts"]] == [
        (row["step"], row["text"]) for row in stored
    ]
    assert (stored[0]["step"], shown["notes"]) == (0, [])


@pytest.mark.parametrize("kind", LOOPS)
def test_the_export_is_the_same(store, kind, tmp_path):
    def export(shell):
        told = shell("export", store.runs[kind], "--out", out := tmp_path / "out", "--json").json
        files = {str(file.relative_to(out)): file.read_bytes() for file in out.rglob("*") if file.is_file()}
        out.rename(tmp_path / type(shell).__name__)
        return told | {"files": files}

    exported = assert_same(store, export)
    assert exported["pool"]["samples"]
    assert f"model/{'adapter_' if kind == 'failed lora' else ''}model.safetensors" in exported["files"]


@pytest.mark.parametrize("kind", ["finished", "align"])
def test_a_finished_run_is_resumed_without_training(store, kind):
    earlier = store.results[kind].json
    resumed = store.now("resume", store.runs[kind], "--json")
    assert [name for _, name in resumed.stages("computed") if name in TRAINS] == []
    for field in ("state", "rounds", "best", "test", "alignment"):
        assert without_additions(resumed.json[field], earlier[field]) == earlier[field]


def test_an_evaluation_is_resumed_from_what_it_generated(store):
    earlier = store.results["evaluate"].json
    store.now("resume", earlier["run"])
    resumed = store.now("status", "--json")
    assert resumed.json["resumes"] == earlier["run"]
    assert resumed.stages("computed") == []
    assert without_additions(resumed.json["evaluation"], earlier["evaluation"]) == earlier["evaluation"]


def test_a_failed_run_goes_on_after_its_finished_round(store):
    earlier = store.results["failed lora"].json
    resumed = store.now("resume", store.runs["failed lora"], "--json")
    assert [stage for stage in resumed.stages("computed") if stage[1] in TRAINS] == [(1, "train")]
    assert (resumed.json["state"], len(resumed.json["rounds"])) == ("completed", 2)
    assert without_additions(resumed.json["rounds"][:1], earlier["rounds"]) == earlier["rounds"]
    assert graded_by(store.now) == {REPOSITORY / "src/filterloop"}
