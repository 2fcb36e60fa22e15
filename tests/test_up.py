"""`filterloop up`, with its real servers and worker."""

import json
import re
import time

import httpx
import psutil
import pytest

from shell import Shell, are_gone, listening_addresses, prefect_states, serving, wait_for
from traps import Traps, family

pytestmark = pytest.mark.loop


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    return Traps(tmp_path_factory.mktemp("traps"))


@pytest.fixture(scope="module")
def served(tmp_path_factory, traps):
    shell = Shell(tmp_path_factory.mktemp("up"), traps.variables).behind_a_watched_proxy()
    with serving(shell) as up:
        yield shell, up


def test_the_deployment_runs_smoke(served):
    shell, _ = served
    shell("deployment", "run", "filter-loop/filter-loop", "-p", "config=smoke", "--watch", program="prefect")
    summary = shell("status", "--json").json
    assert (summary["state"], len(summary["rounds"])) == ("completed", 2)

    mlflow = re.search(r"MLflow UI: +(\S+)", shell.output())[1]
    found = httpx.get(f"{mlflow}/api/2.0/mlflow/runs/get", params={"run_id": summary["mlflow_run"]}, trust_env=False)
    assert found.json()["run"]["info"]["status"] == "FINISHED"
    assert not shell.run("smoke").stages("computed"), "the terminal and the deployment share one store"


@pytest.mark.parametrize("ending", [pytest.param("Cancelled", marks=pytest.mark.slow), "Crashed"])
def test_a_run_that_is_cancelled_or_killed_leaves_nothing_running_and_retry_resumes_it(served, traps, ending):
    shell = served[0].with_variables(PREFECT_API_URL=re.search(r"PREFECT_API_URL=(\S+)", served[0].output())[1])
    overrides = json.dumps([f"per_round.1.train={{steps: 3, weight_decay: 0.{len(ending)}}}", "test.enabled=false"])
    (shell.folder / "mine.yaml").write_text("extends: smoke")
    traps.arm("publish .*/train-.*/checkpoints/step-000003")
    parameters = ["-p", "config=mine.yaml", "-p", f"overrides={overrides}"]
    shell("deployment", "run", "filter-loop/filter-loop", *parameters, program="prefect")
    traps.held()
    running = shell("status", "--json").json
    processes = family(psutil.Process(running["pid"]))
    if ending == "Cancelled":
        shell("flow-run", "cancel", running["flow_run"], program="prefect")
    else:
        processes[0].kill()
        time.sleep(10)  # Prefect's worker reports the crash a second time, which would undo a retry
    wait_for(lambda: are_gone(processes))
    traps.release()
    wait_for(lambda: not {"Running", "Cancelling"} & set(prefect_states(shell, running["flow_run"])))
    assert prefect_states(shell, running["flow_run"])[0] == ending

    shell("flow-run", "retry", running["flow_run"], program="prefect")
    wait_for(lambda: prefect_states(shell, running["flow_run"])[0] in ("Completed", "Failed"))
    retried = shell("status", running["run"], "--json")
    assert (retried.json["state"], retried.json["attempt"]) == ("completed", 2)
    assert retried.stages("computed")[0] == (1, "train")
    assert "Training continues after step 3 of 3" in shell("logs", running["run"]).stdout


def test_prefect_refuses_the_name_said_once(served):
    shell, _ = served
    refusal = shell("deployment", "run", "filter-loop", program="prefect", status=1)
    assert "<flow-name>/<deployment-name>" in refusal.stdout + refusal.stderr


def test_both_pages_are_served_on_loopback_only(served):
    shell, up = served
    for url in re.findall(r"UI: +(\S+)", shell.output()):
        assert "<html" in httpx.get(url, trust_env=False, follow_redirects=True).text
    addresses = listening_addresses(up.pid)
    assert len(addresses) >= 2
    assert {address.ip for address in addresses} == {"127.0.0.1"}


def test_nothing_has_tried_to_leave_the_machine(served):
    assert served[0].proxied_requests == []


def test_a_second_up_is_refused(served):
    assert "already serving" in served[0]("up", status=2).stderr


def test_stopping_leaves_nothing_behind(served):
    shell, up = served
    children = psutil.Process(up.pid).children(recursive=True)
    up.terminate()
    assert up.wait(60) == 0
    wait_for(lambda: are_gone(children))
    assert not (shell.folder / "prefect.toml").exists()
