"""A server that does not answer, and a reader of our output that has left."""

import os
import socket
import subprocess
import sys

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from filterloop.errors import RetryableError
from filterloop.store.home import Home
from filterloop.store.tracking import mlflow
from shell import Shell


@pytest.fixture
def closed_port():
    """The URL of a loopback port that is ours and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_an_unreachable_mlflow_is_named_after_a_few_attempts_and_one_warning(
    closed_port, tmp_path, monkeypatch, caplog
):
    pauses = []
    monkeypatch.setattr("urllib3.util.retry.Retry.sleep", lambda *_: pauses.append(1))
    monkeypatch.setattr(mlflow._OUTAGE_FILTER, "_quiet_until", 0)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", closed_port)
    with pytest.raises(RetryableError, match=rf"{closed_port} does not answer \(.*refused.*MLFLOW_TRACKING_URI"):
        mlflow.Tracking(Home(tmp_path))
    assert len(pauses) == 2

    # In the middle of a run the client keeps all its patience.
    with pytest.raises(MlflowException):
        MlflowClient(closed_port).get_run("0" * 32)
    assert len(pauses) > 6
    warnings = [record.getMessage() for record in caplog.records if record.name.startswith("urllib3")]
    assert warnings == ["The MLflow server (MLFLOW_TRACKING_URI) does not answer, and is asked again."]


@pytest.mark.lengthy
def test_an_unreachable_prefect_names_its_variable(closed_port, tmp_path):
    said = Shell(tmp_path, {"PREFECT_API_URL": f"{closed_port}/api"}).run("smoke", status=1).stderr
    assert f"Error: The Prefect server {closed_port}/api does not answer" in said
    assert "PREFECT_API_URL" in said
    assert "traceback" not in said.lower()


def test_progress_goes_on_into_the_log_when_nobody_reads_it(closed_pipe):
    program = "from filterloop.report.progress import Display; say = Display(print).say; say('one'); say('two')"
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=closed_pipe, text=True)
    assert done.stdout == "one\ntwo\n"


@pytest.mark.loop
def test_a_run_completes_when_nobody_reads_its_output(warm_shell, smoke, closed_pipe):
    command, pipes = warm_shell.command("run", "smoke"), {"stdout": closed_pipe, "stderr": closed_pipe}
    assert subprocess.run(command, cwd=warm_shell.folder, env=warm_shell.environment, **pipes).returncode == 0
    latest = warm_shell("status", "--json").json
    assert (latest["state"], latest["best"]) == ("completed", smoke.json["best"])
    assert latest["run"] != smoke.json["run"]
