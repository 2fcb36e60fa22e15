"""The package as it is installed away from the checkout. These tests see what is committed."""

import subprocess
import sys
from pathlib import Path

import pytest

from common import REPOSITORY
from manual import follow
from shell import Shell, serving, wait_for

pytestmark = pytest.mark.slow

UV = Path(sys.executable).with_name("uv")


def clone(folder, *options):
    subprocess.run(["git", "clone", "--quiet", *options, REPOSITORY, folder], check=True)
    return folder


@pytest.mark.loop
@pytest.mark.parametrize("source", ["wheel", "git", "git-with-the-versions-that-vllm-needs"])
def test_an_installed_copy_runs_smoke_and_up(tmp_path, source):
    if source == "wheel":
        subprocess.run([UV, "build", "--quiet", "--out-dir", tmp_path, clone(tmp_path / "clone")], check=True)
        [requirement] = tmp_path.glob("*.whl")
    else:
        requirement = f"filterloop{'' if source == 'git' else '[vllm,deepspeed]'} @ git+{REPOSITORY.as_uri()}"
    python = tmp_path / "environment/bin/python"
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "environment"], check=True)
    subprocess.run([UV, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, requirement], check=True)

    (tmp_path / "elsewhere").mkdir()
    shell = Shell(tmp_path / "elsewhere", {}, python)
    assert shell.run("smoke").json["state"] == "completed"
    with serving(shell):
        parameters = ["-p", "config=smoke", "-p", 'overrides=["rounds=3"]']
        shell("deployment", "run", "filter-loop/filter-loop", *parameters, "--watch", program="prefect")
        first = shell("status", "--json").json
        assert len(first["rounds"]) == 3
        shell("flow-run", "retry", first["flow_run"], program="prefect")
        wait_for(lambda: (now := shell("status", "--json").json)["attempt"] == 2 and now["state"] != "running")
        assert shell("status", "--json").json["rounds"] == first["rounds"]


@pytest.mark.loop
def test_the_readmes_commands_work_in_a_clean_clone(tmp_path):
    folder = clone(tmp_path / "clone")
    shell = Shell(folder, {}, folder / ".venv/bin/python")
    # The whole of scripts/test is what .ci/run calls.
    printed = follow(folder / "README.md", shell, leave_out=["scripts/test"])
    assert "Round 2: validation" in printed["scripts/demo"]
    assert (folder / "report.html").is_file()
    assert shell("status", "--json").json["config"] == "smoke"


def test_the_sampler_installs_with_numpy_alone(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "environment"], check=True)
    shell = Shell(clone(tmp_path / "clone"), {}, tmp_path / "environment/bin/python")
    follow(REPOSITORY / "docs/own-trainer.md", shell)
    program = "from filterloop.api.curriculum import Curriculum; print(len(Curriculum(9).choose(4)))"
    assert shell("-I", "-c", program, program="python").stdout == "4\n"


def test_a_clone_without_symlinks_refuses_to_build(tmp_path):
    broken = clone(tmp_path / "clone", "-c", "core.symlinks=false")
    done = subprocess.run([UV, "build", "--wheel", broken], capture_output=True, text=True)
    assert done.returncode
    assert "should be symlinks" in done.stderr
