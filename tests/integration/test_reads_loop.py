"""Whole runs whose user's code reads what no key holds."""

import os

import pytest

from common import timeline_rows, write_jsonl
from shell import Shell

pytestmark = pytest.mark.loop

CODE = """
import os, posix, zlib
from pathlib import Path

def grade(completions, id):
    with open("graded.log", "a") as log:
        print(id[0], file=log)
    # The file stands for the state of a service, and `posix.access` is not noted as a read.
    if posix.access("down", os.F_OK) and int(id[0].rpartition("-")[2]) >= 4:
        raise ConnectionError("the judge is down")
    return [(2 + zlib.crc32(str(text).encode()) % 8) / float(os.environ["DIVISOR"]) for text in completions]

def convert(row):
    return row | {"id": os.environ.get("PREFIX", "") + row["id"]}

def embed(texts):
    return [[len(text) % int(Path("modulus.txt").read_text()), 1] for text in texts]
"""
POLICY = """
import os

KEPT = int(os.environ.get("KEPT", 8))

def keep(scores, rng):
    return scores["id"][:KEPT]
"""
CONFIG = """
extends: smoke
rounds: 1
reward: mine.py:grade
test: {enabled: false}
filter: {policy: "policy.py:keep"}
compute: {env: {DIVISOR: 10}}
"""


@pytest.fixture
def project(tmp_path, warm_shell, request):
    (tmp_path / "mine.py").write_text(f"{CODE}\n# {request.node.name} shares no stage with another test.\n")
    (tmp_path / "policy.py").write_text(POLICY)
    (tmp_path / "mine.yaml").write_text(CONFIG)
    return Shell(tmp_path, warm_shell.variables | {"FILTERLOOP_HOME": str(warm_shell.home)})


def to_compute(shell, *arguments):
    stages = shell(*arguments, "--dry-run", "--json").json["stages"]
    return {s["subject"] or s["name"]: "; ".join(s["why"]) for s in stages if s["state"] == "compute"}


def test_a_variable_that_the_reward_reads_changes_the_score(project):
    first = project("score", "mine.yaml", "--json")
    second = project("score", "mine.yaml", "--json", "--set=compute.env.DIVISOR=20")
    assert "baseline is computed again: the variable DIVISOR, which your code reads, has changed" in second.stderr
    assert second.json["baseline"] == pytest.approx(first.json["baseline"] / 2)
    third = project("score", "mine.yaml", "--json", "--set=compute.env.NCCL_DEBUG=INFO", "--set=compute.env.UNREAD=1")
    assert (third.stages("computed"), third.json["baseline"]) == ([], first.json["baseline"])


@pytest.mark.slow
def test_no_edit_of_what_the_reward_reads_leaves_the_old_score(project):
    (project.folder / "lib").mkdir()
    modules = ["lib/by_sys_path.py", "by_name.py", "same_size_and_time.py"]
    for name, text in (("gold.txt", "0"), *((name, "N = 0") for name in modules)):
        (project.folder / name).write_text(text)
    (project.folder / "mine.py").write_text(
        "import importlib, os, sys\nsys.path += [os.getcwd(), os.path.abspath('lib')]\n"
        "import by_sys_path, same_size_and_time\n"
        "def grade(completions):\n"
        "    modules = by_sys_path.N + importlib.import_module('by_name').N + same_size_and_time.N\n"
        "    rest = int(open('gold.txt').read()) + os.path.exists('flag') + int(os.environ.get('BONUS', 0))\n"
        "    return [(modules + rest) / 10] * len(completions)"
    )

    def edit(name, text):
        before = (file := project.folder / name).exists() and file.stat()
        file.write_text(text)
        if name.startswith("same"):
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def tenths(shell=project):
        return round(10 * shell("score", "mine.yaml", "--json").json["baseline"])

    scores = [tenths()]
    for name, text in (("gold.txt", "1"), ("flag", ""), *((name, "N = 1") for name in modules)):
        edit(name, text)
        scores.append(tenths())
    assert [*scores, tenths(project.with_variables(BONUS="1"))] == [0, 1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_dry_run_and_a_fork_know_what_the_reward_and_the_policy_have_read(project):
    first = project.run("mine.yaml")
    assert to_compute(project, "run", "mine.yaml") == {}
    planned = to_compute(project, "run", "mine.yaml", "--set=compute.train.setup=export DIVISOR=20")
    assert planned == {"train": "the variable DIVISOR, which your code reads, has changed"}
    fewer = project.with_variables(KEPT="6").run("mine.yaml")
    assert (fewer.stages("computed"), fewer.json["rounds"][0]["kept"]) == ([(0, "filter")], 6)

    fork = ["resume", first.json["run"], "--from-round=1"]
    assert "current" not in to_compute(project, *fork)
    forked = project(*fork, "--set=compute.env.DIVISOR=100", "--json")
    assert forked.json["best"]["validation"] < 0.1 < first.json["best"]["validation"]


@pytest.mark.slow
def test_progress_that_was_made_with_another_value_is_not_used(project):
    (project.folder / "down").touch()
    project.run("mine.yaml", "infer.chunk_size=4", "grading.max_failed_share=0", status=1)
    (project.folder / "down").unlink()
    assert "goes on from its progress" in to_compute(project, "resume")["baseline"]
    change = "--set=compute.env.DIVISOR=100"
    assert "starts without its progress: the variable DIVISOR" in to_compute(project, "resume", change)["baseline"]
    resumed = project("resume", change, "--json")
    assert resumed.json["baseline"] < 0.1


@pytest.mark.slow
def test_a_format_and_an_embedding_are_held_to_what_they_have_read(project):
    write_jsonl(project.folder / "rows.jsonl", timeline_rows(12, "mine"))
    (project.folder / "modulus.txt").write_text("3")
    settings = ["data={train: rows.jsonl, format: mine.py:convert}", "filter.policy=adaptive"]
    project.run("mine.yaml", *settings, "filter.similar.embedding=mine.py:embed")
    assert to_compute(project, "resume") == {}
    assert "PREFIX" in to_compute(project.with_variables(PREFIX="x"), "resume")["intake"]
    (project.folder / "modulus.txt").write_text("4")
    assert "modulus.txt" in to_compute(project, "resume")["similarity"]
