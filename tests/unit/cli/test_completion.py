import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete

from filterloop.cli.main import main
from filterloop.recipes import RECIPES


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FILTERLOOP_HOME", raising=False)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in (
        "small.yaml",
        "smudge.txt",
        ".filterloop/runs/ab12/summary.json",
        ".filterloop/runs/cd34/summary.json",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()


def offered(line):
    *words, typed = line.split(" ")
    items = ShellComplete(main, {}, "filterloop", "").get_completions(words, typed)
    return sorted(item.value if item.type == "plain" else f"<{item.type}>" for item in items)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("resu", ["resume"]),
        ("init ", sorted(RECIPES)),
        ("run sm", ["small.yaml", "smoke"]),
        ("check ../", ["<file>"]),
        ("inspect ", ["<file>"]),
        ("grade ", ["<file>"]),
        ("filter ", ["<file>"]),
        ("status ", ["ab12", "cd34"]),
        ("why sample-1 c", ["cd34"]),
        ("gc --forget a", ["ab12"]),
        ("run smoke --set tra", ["train."]),
        ("run smoke --set train.lo", ["train.lora.", "train.loss."]),
        ("resume --set seed=1 --set train.loss.kl", ["train.loss.kl=", "train.loss.kl_weight="]),
        ("run --set per_round.2.train.ep", ["per_round.2.train.epochs="]),
        ("evaluate --set evaluate.arms.mine.str", ["evaluate.arms.mine.strategy="]),
        ("run --set nothing.", []),
    ],
)
def test_what_is_offered(line, expected):
    assert offered(line) == expected


def test_names_are_offered_beside_ids_but_not_removed_runs_or_text_that_a_shell_would_run():
    for run, name in (("ab12", "low-rate"), ("cd34", "x; touch y"), ("ef56", "lost")):
        (folder := Path(".filterloop/runs", run)).mkdir(exist_ok=True)
        (folder / "summary.json").write_text(json.dumps({"name": name}))
    (folder / "removed").touch()
    for line in ("status ", "diff ab12 ", "rm ab12 ", "resume "):
        assert offered(line) == ["ab12", "cd34", "low-rate"]


def test_without_a_store_no_run_is_offered_and_nothing_is_made(monkeypatch):
    monkeypatch.setenv("FILTERLOOP_HOME", "elsewhere")
    assert offered("status ") == []
    assert not Path("elsewhere").exists()


def test_it_loads_no_heavy_library():
    code = """
import sys
from click.shell_completion import ShellComplete
from filterloop.cli.main import main
for words in (["run"], ["status"], ["run", "--set"]):
    assert ShellComplete(main, {}, "filterloop", "").get_completions(words, "")
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"mlflow", "numpy", "pandas", "prefect", "pyarrow", "rich", "torch"} & set(loaded)


@pytest.mark.parametrize(
    ("shell", "start", "setup"),
    [
        ("bash", ["--norc", "-i"], 'eval "$(filterloop completion bash)"'),
        ("zsh", ["-f", "-i"], 'autoload -U compinit; compinit -u -D; eval "$(filterloop completion zsh)"'),
    ],
)
def test_a_real_shell_completes_a_key_without_a_space_after_it(shell, start, setup):
    if not (shutil.which(shell) and shutil.which("script")):
        pytest.skip(f"needs {shell} and script")
    # Ctrl-A goes to the line's start, where `echo` turns it into output.
    typed = f"{setup}\nfilterloop run smok\t--set train.learni\t1 >line\x01echo \nexit\n"
    terminal = ["script", "-qec", " ".join([shell, *start]), "/dev/null"]
    variables = os.environ | {"TERM": "xterm", "HOME": str(Path.cwd()), "EDITOR": "", "VISUAL": ""}
    subprocess.run(terminal, input=typed.encode(), env=variables, capture_output=True, timeout=120, check=True)
    assert Path("line").read_text() == "filterloop run smoke --set train.learning_rate=1\n"


@pytest.mark.skipif(not shutil.which("fish"), reason="needs fish")
def test_fish_completes():
    code = "filterloop completion fish | source; complete -C 'filterloop status a'"
    variables = os.environ | {"HOME": str(Path.cwd())}
    done = subprocess.run(["fish", "-N", "-c", code], env=variables, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["ab12"]
