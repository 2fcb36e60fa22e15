"""`filterloop up`, with its real servers and worker."""

import re

import httpx
import psutil
import pytest

from shell import Shell, are_gone, listening_addresses, serving, wait_for

pytestmark = pytest.mark.loop


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("up"), {}).behind_a_watched_proxy()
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
