"""Each page's commands and programs, as typed by a reader who has the files of Getting started."""

import json
import re
from contextlib import nullcontext
from dataclasses import dataclass, field

import pandas as pd
import pytest

from common import REPOSITORY
from manual import PAGES, blocks, follow, save_files, shown_commands, typed
from shell import Shell, serving

TUTORIAL = REPOSITORY / "docs/getting-started.md"
TRAIN = "filterloop run mine.yaml --name mine"
PLACEHOLDERS = {"RUN": "mine", "SAMPLE_ID": "piano"}
_CONVERTED = {"filterloop check": "unit/migration/test_converted_configs.py", "filterloop run": None}

# These need GPUs, a cluster, a server, the Hub or many minutes. The test that is named runs the like, and None means
# that no test does.
ELSEWHERE = {
    "alignment.md": {
        "demo-align": "integration/alignment/test_align_recipes.py",
        "Dahoas": "unit/data/test_preparing.py",
        "s3://": "unit/store/test_remote.py",
    },
    "clusters.md": {
        "^filterloop .*(launcher=|--host)": "integration/on_clusters/test_cluster_loops.py",
        "^sbatch": "integration/on_clusters/test_launchers.py",
    },
    "engines.md": {
        "pip install": "integration/test_install.py",
        "engine=vllm ": "integration/with_vllm/test_vllm.py",
        "vllm serve|vllm-server": "integration/with_vllm/test_vllm_server.py",
    },
    "evaluation.md": {"demo-eval|clembench|clemcore": "integration/test_evaluate.py"},
    "exporting.md": {"hf auth|push-to-hub": "unit/api/test_upload.py"},
    "from-align-anything.md": _CONVERTED,
    "from-playpen.md": {"filterloop evaluate": "integration/test_evaluate.py"},
    "from-time-r1.md": _CONVERTED,
    "from-trl.md": _CONVERTED,
    "from-verl.md": _CONVERTED,
    "media.md": {"demo-video": "integration/test_media_loop.py"},
    "memory.md": {"Qwen/": "unit/memory/test_memory_checks.py"},
    "outside-trainer.md": {"grpo_trainer.yaml": "integration/test_outside_loop.py"},
    "own-trainer.md": {"pip install": "integration/test_install.py"},
    "shared-stores.md": {"": "integration/on_clusters/test_postgres_and_s3.py"},
    "tools.md": {"demo-tools": "integration/test_acceptance.py"},
    "watching.md": {"filterloop up": "integration/test_up.py", "^ssh ": None},
}


@dataclass
class Reading:
    prints: str
    """A pattern for something that the page's commands and programs must print."""
    before: list = field(default_factory=list)
    """What the page takes its reader to have done."""
    files: dict = field(default_factory=dict)
    needs_up: bool = False


ALIGNS = """
model: generated:tiny
rounds: 1
align: {preferences: pairs.jsonl}
prompt: {max_completion_tokens: 8}
train: {steps: 2}
"""
READINGS = {
    "alignment.md": Reading("Reward model", files={"mine.yaml": ALIGNS}),
    "clusters.md": Reading("Round 1: validation"),
    "code.md": Reading(r"1\.000"),
    "comparing.md": Reading("against rounds=5", files={"mine.yaml": "{extends: smoke, rounds: 1}"}),
    "concepts.md": Reading("round 1 train: cached"),
    "configuration.md": Reading("Round 4: validation"),
    "curriculum.md": Reading("too_hard"),
    "data.md": Reading("Ann reads a book"),
    "exporting.md": Reading("next.parquet", [TRAIN]),
    "from-align-anything.md": Reading("mine.yaml", ["rm mine.yaml"]),
    "from-logs.md": Reading("Matched 960; 0 unmatched"),
    "from-playpen.md": Reading("mine.yaml", ["rm mine.yaml"]),
    "from-time-r1.md": Reading("mine.yaml", ["rm mine.yaml"]),
    "from-trl.md": Reading("mine.yaml", ["rm mine.yaml"]),
    "from-verl.md": Reading("mine.yaml", ["rm mine.yaml"]),
    "layouts.md": Reading("2 samples, read as chat"),
    "media.md": Reading("What is shown", files={"rows.jsonl": '{"question": "What is shown?", "images": ["a.png"]}'}),
    "memory.md": Reading("mine.yaml", ["rm mine.yaml"]),
    "prompts.md": Reading("Be brief"),
    "reasoning-gym.md": Reading("Round 0: validation"),
    "recipes.md": Reading("mine.yaml", ["rm mine.yaml"]),
    "report.md": Reading("report.html", [TRAIN]),
    "resuming.md": Reading("12 training samples are new", [f"{TRAIN} --set rounds=4"]),
    "rewards.md": Reading("1 1.0 None"),
    "rollouts.md": Reading("Step 10", [TRAIN]),
    "running.md": Reading("train.learning_rate  0.0001  0.001", needs_up=True),
    "speed.md": Reading("peak"),
    "store.md": Reading("cached", ["filterloop run smoke --name low --set train.learning_rate=3e-5"]),
    "tracking.md": Reading("step 3 of"),
}


def run_elsewhere(page):
    patterns = ELSEWHERE.get(page.name, ())
    return [command for command in shown_commands(page) if any(re.search(one, command) for one in patterns)]


def whole_programs(page):
    """The others are parts of a reader's own trainer."""
    start = re.compile(r"from filterloop\.api\.(filtering|grading|inspecting|running) ")
    return [text for language, _, text in blocks(page) if language == "python" and start.match(text)]


def test_every_command_is_run_here_or_listed():
    for page in PAGES:
        if page.name not in (*READINGS, "README.md", TUTORIAL.name):
            assert (run_elsewhere(page), whole_programs(page)) == (shown_commands(page), []), page.name
        for pattern, test in ELSEWHERE.get(page.name, {}).items():
            assert any(re.search(pattern, command) for command in shown_commands(page)), pattern
            assert test is None or (REPOSITORY / "tests" / test).is_file(), test


@pytest.fixture
def readers_folder(tmp_path, tiny_model):
    """The tutorial's files, and its rows under the names and layouts that other pages speak of."""
    save_files(TUTORIAL, tmp_path)
    rows = pd.read_csv(tmp_path / "events.csv")
    rows.assign(id=rows["id"] + "-2", question="Hello. " + rows["question"]).to_csv(tmp_path / "more.csv", index=False)
    rows.to_parquet(tmp_path / "train.parquet")
    rows.rename(columns={"question": "Task Text"}).to_csv(tmp_path / "tasks.csv", index=False)
    rows.assign(difficulty=40.0).to_json(tmp_path / "train_v4_cloud.json", orient="records")
    (tmp_path / "rollouts").mkdir()
    logged = [
        {"input": question, "output": "", "score": float(index < number % 9), "step": step}
        for step in range(1, 11)
        for number, question in enumerate(rows["question"])
        for index in range(8)
    ]
    tables = {
        "train.jsonl": rows,
        "pairs.jsonl": pd.DataFrame({"prompt": rows["question"], "chosen": rows["answer"], "rejected": "Ann"}),
        "rollouts/all.jsonl": pd.DataFrame(logged),
    }
    for name, table in tables.items():
        table.to_json(tmp_path / name, orient="records", lines=True)
    solved = {"text": "Negate a number.", "code": "def negate(x): return -x", "test_list": ["assert negate(2) == -2"]}
    (tmp_path / "mbpp.jsonl").write_text(json.dumps(solved))
    (tmp_path / "a.png").symlink_to(REPOSITORY / "docs/report.png")
    (tmp_path / "checkpoint").symlink_to(tiny_model)
    return tmp_path


@pytest.mark.slow
@pytest.mark.loop
@pytest.mark.parametrize("name", READINGS)
def test_a_pages_commands_and_programs_work(name, readers_folder, prefect_server):
    page, reading = REPOSITORY / "docs" / name, READINGS[name]
    has_own_server = reading.needs_up or "filterloop up" in shown_commands(page)
    shell = Shell(readers_folder, {} if has_own_server else prefect_server)
    for file, text in reading.files.items():
        (shell.folder / file).write_text(text)
    for command in reading.before:
        typed(command, shell)
    with serving(shell) if reading.needs_up else nullcontext():
        printed = [*follow(page, shell, run_elsewhere(page), PLACEHOLDERS).values()]
        printed += [shell("-c", program, program="python").stdout for program in whole_programs(page)]
    assert re.search(reading.prints, "".join(printed)), "".join(printed)


@pytest.mark.slow
@pytest.mark.loop
def test_getting_started_does_what_it_says(tmp_path):
    shell = Shell(tmp_path, {})
    printed = follow(TUTORIAL, shell)
    assert "round 1 train: cached" in printed["filterloop resume --set rounds=3"]
    assert "too_hard" in printed["filterloop why piano"]
    assert "Ann plays the piano" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "trained/model/config.json").is_file()
    [pool] = (tmp_path / "trained").glob("*.csv")
    assert sum(name in pool.read_text() for name in ("piano", "floor")) < 2
    assert len(shell("status", "--json").json["rounds"]) == 4
