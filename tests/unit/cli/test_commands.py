import subprocess
import sys

import pytest

from common import write_jsonl
from filterloop.config.loading import load_config
from filterloop.recipes import RECIPES
from shell import Shell


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path, {})


@pytest.mark.parametrize("recipe", RECIPES)
def test_init_writes_the_recipe_and_overwrites_nothing(shell, monkeypatch, recipe):
    monkeypatch.chdir(shell.folder)
    shell("init", recipe, "--out", "mine.yaml")
    assert load_config("mine.yaml") == load_config(recipe)
    assert "File exists" in shell("init", recipe, "--out", "mine.yaml", status=2).stderr


def test_check_shows_a_prompt_and_what_is_set_aside_and_stores_nothing(shell, tiny_model):
    rows = [{"question": "What is 2 + 2?\x1b[2J", "answer": "2 + 2 = 4\n#### 4"}, {"question": "And this?"}]
    write_jsonl(shell.folder / "sums.jsonl", rows)
    (shell.folder / "mine.yaml").write_text(
        f"model: {tiny_model}\nreward: gsm8k\ndata: {{train: sums.jsonl}}\n"
        "prompt: {system: Be brief., template: '{prompt} End with ####.'}\n"
    )
    printed = shell("check", "mine.yaml").stdout
    assert "system: Be brief.\nuser: What is 2 + 2?\\x1b[2J End with ####.\nassistant:" in printed
    assert "With too few samples to hold any out" in printed
    assert "  completions    up to 512 tokens; the model's context is 2,048\n" in printed
    assert "1 set aside (first: sums.jsonl, row 2)" in printed
    assert sorted(file.name for file in shell.folder.iterdir()) == ["mine.yaml", "sums.jsonl"]


def test_a_trial_measures_and_projects(shell, tiny_model):
    settings = [f"model={tiny_model}", "prompt.max_completion_tokens=3", "rounds=4"]
    checked = shell("check", "smoke", "--trial", "--json", *(f"--set={item}" for item in settings)).json
    plan, trial = checked["plan"], checked["trial"]
    assert (plan["steps"], plan["learning_rate"], plan["max_completion_tokens"]) == ([6] * 4, 1e-4, 3)
    assert plan["peak_memory_bytes"] == max(stage["peak_bytes"] for stage in checked["memory"])
    assert trial["truncated_share"] > 0.9, "this model's answers take four tokens"
    assert 1e8 < trial["peak_memory_bytes"] < 1e10
    assert trial["projected_hours"] > 0
    weights = (tiny_model / "model.safetensors").stat().st_size
    assert trial["projected_disk_bytes"] == pytest.approx((4 + 6) * weights, rel=0.02)
    assert not list(shell.folder.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "smoke", "--set", "reward=gsm8k", "--set", "filter.policy=band"], "band cannot keep anything"),
        (["run", "smoke", "--set", "train.learning_rte=1"], "Did you mean"),
        (["run", "gsm8k"], "data.train: there is no file"),
        (["run", "smok"], "Did you mean 'smoke'?"),
        (["check", "smoke", "--set", "infer.python=./nowhere"], "Cannot run"),
        (["check", "smoke", "--set", "model=./nowhere"], "there is no folder"),
        (["status"], "There are no runs"),
        (["resume"], "There are no runs"),
        (["run", "smoke", "--detach", "--set", "notify=tell-me"], "name a function"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(shell, arguments, message):
    result = shell(*arguments, status=2)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("packages", "strangers"),
    [
        (["cli", "flows", "tasks", "runtime", "store", "launch", "report", "curriculum"], ["torch", "transformers"]),
        (["workers", "training"], ["prefect", "mlflow"]),
    ],
    ids=["orchestrator", "worker"],
)
def test_neither_kind_of_process_loads_the_libraries_of_the_other(packages, strangers):
    """Unlike import-linter, this also sees what our libraries import."""
    script = f"""
import importlib, pkgutil, sys
for name in {packages}:
    package = importlib.import_module("filterloop." + name)
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        # TRL's trainers and DeepSpeed import MLflow, and are loaded only by a job that trains with them.
        if not module.name.endswith(("trl_trainers", "zero", "zero2", "zero3")):
            importlib.import_module(module.name)
print([name for name in {strangers} if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_a_file_that_a_users_module_leaves_open_is_written_in_spite_of_quick_imports(tmp_path):
    (tmp_path / "mine.py").write_text("log = open('log.txt', 'w')\ndef note(): log.write('noted')")
    script = """
from filterloop import imports, plugins
note = plugins.load("mine:note")
with imports.quick_imports():
    note()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "log.txt").read_text() == "noted"
