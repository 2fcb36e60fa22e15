"""`filterloop up`, with its real servers and worker."""

import json
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import httpx
import psutil
import pytest
import yaml

from browser import browser_page
from common import USER_CODE, rows_of
from filterloop.records.comparison import Arm, Comparison
from filterloop.records.compute import Compute
from filterloop.records.summary import RoundSummary
from filterloop.report.comparison import comparison_page
from filterloop.report.text import printable
from filterloop.runtime.ui.artifacts import Histogram, RoundView
from prefect_ui import HOSTILE, SHOWN, PrefectUi
from shell import Shell, are_gone, listening_addresses, prefect_states, serving, wait_for
from traps import Traps, family

pytestmark = pytest.mark.loop

SECRET = "a-made-up-key"
NEVER = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    return Traps(tmp_path_factory.mktemp("traps"))


@pytest.fixture(scope="module")
def served(tmp_path_factory, traps):
    shell = Shell(tmp_path_factory.mktemp("up"), traps.variables | {"JUDGE_API_KEY": SECRET}).behind_a_watched_proxy()
    with serving(shell) as up:
        yield shell, up


def test_the_deployment_runs_smoke(served):
    shell, _ = served
    shell("deployment", "run", "filter-loop/filter-loop", "-p", "config=smoke", "--watch", program="prefect")
    summary = shell("status", "--json").json
    assert (summary["state"], len(summary["rounds"])) == ("completed", 2)

    mlflow = re.search(r"MLflow UI: +(\S+)", shell.output())[1]
    found = httpx.get(
        f"{mlflow}/api/2.0/mlflow/runs/get", params={"run_id": summary["mlflow_run"]}, auth=shell.auth, trust_env=False
    )
    assert found.json()["run"]["info"]["status"] == "FINISHED"
    assert not shell.run("smoke").stages("computed"), "the terminal and the deployment share one store"


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["Cancelled", "Crashed"])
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
    wait_for(lambda: are_gone(processes))
    traps.release()
    wait_for(lambda: not {"Running", "Cancelling"} & set(prefect_states(shell, running["flow_run"])))
    assert prefect_states(shell, running["flow_run"])[0] == ending
    assert shell("status", "--json").json["state"] == ("stopped" if ending == "Cancelled" else "failed")

    shell("flow-run", "retry", running["flow_run"], program="prefect")
    wait_for(lambda: prefect_states(shell, running["flow_run"])[0] in ("Completed", "Failed"))
    retried = shell("status", running["run"], "--json")
    assert (retried.json["state"], retried.json["attempt"]) == ("completed", 2)
    assert retried.stages("computed")[0] == (1, "train")
    assert "Training continues after step 3 of 3" in shell("logs", running["run"]).stdout


def write_hostile_task(folder):
    """Returns the folder through which the test steers its reward."""
    gate = folder / "gate"
    gate.mkdir()
    (gate / "hold").touch()
    for split, count in (("train", 24), ("validation", 4)):
        rows = [{"id": f"{split}{n} {HOSTILE}", "prompt": f"{split}{n} {HOSTILE}", "answer": "1"} for n in range(count)]
        (folder / f"{split}.jsonl").write_text("\n".join(json.dumps(row | {"source": HOSTILE}) for row in rows))
    settings = {
        "extends": "smoke",
        "data": {"train": "train.jsonl", "validation": "validation.jsonl", "test": None},
        "reward": [{"name": f"{USER_CODE}/steered_reward.py:judge", "options": {"gate": str(gate), "holds_after": 14}}],
        "grading": {"timeout_seconds": 600},
        "train": {"steps": 4, "prompts_per_step": 2},
        "score": {"over": "all"},
        "filter": {"policy": "gaussian", "max_samples": 10},
        "test": {"enabled": False},
    }
    (folder / "hostile.yaml").write_text(yaml.safe_dump(settings))
    return gate


def test_a_person_follows_a_run_in_the_browser_sees_it_fail_and_presses_retry(served):
    shell, _ = served
    gate = write_hostile_task(shell.folder)
    with browser_page(auth=shell.auth) as page:
        ui = PrefectUi(page, shell)
        # One of the names that the form suggests at random.
        loop = ui.start_from_the_form("filter-loop", config="hostile.yaml", run_name="Tasty-Vicuña")
        name = loop[-8:]

        # Round 1 is held in its last step.
        ui.waits(loop, lambda: "3/4 steps" in ui.progress(loop) and "1 of 2" in ui.progress(loop))
        assert ui.api(f"flow_runs/{loop}")["name"] == f"hostile {name}"
        ui.sees(loop, "Artifacts", "Now round 1 train: 3/4 steps")
        ui.shows(f"hostile {name}")
        live = ui.open_subflow(loop, "round 1")
        ui.sees(live, "Artifacts", re.compile(r"75% · about .+ left"))
        ui.sees(live, "Logs", f"{SHOWN} with [JUDGE_API_KEY]")
        ui.require_only_text()

        (gate / "fail").touch()
        (gate / "hold").unlink()
        ui.waits(loop, lambda: ui.has_ended(loop))
        ui.sees(loop, "Details", "To go on from round 1 infer")
        assert ui.state() == "Failed"
        first_line = ui.api(f"flow_runs/{loop}")["state"]["message"].partition("\n")[0]
        assert f"ValueError: [JUDGE_API_KEY] is refused for {SHOWN}" in first_line
        assert first_line.endswith(f"press Retry or run `filterloop resume {name}`.")
        ui.shows(first_line)
        assert page.get_by_text(first_line).first.evaluate("one => getComputedStyle(one).whiteSpace") == "pre-wrap"
        ui.require_only_text()
        states = ui.task_states(live, until="round 1 infer", is_="Failed")
        assert states["round 1 train"] == "Completed"
        failed = shell("status", name).stdout

        (gate / "fail").unlink()
        ui.retry(loop)
        ui.waits(loop, lambda: ui.has_ended(loop))
        ui.sees(loop, "Artifacts", "100% · completed")
        assert ui.state() == "Completed"
        assert ui.task_states(loop, until="baseline", is_="Cached")["intake"] == "Cached"
        states = ui.task_states(ui.open_subflow(loop, "round 0"), until="round 0 select", is_="Cached")
        assert list(states.values()) == ["Cached"] * 5
        states = ui.task_states(ui.open_subflow(loop, "round 1"), until="round 1 select", is_="Completed")
        assert [states[f"round 1 {task}"] for task in ("train", "infer", "infer shard 0")] == [
            "Cached",
            *["Completed"] * 2,
        ]

        result = shell("status", name, "--json")
        row = result.json["rounds"][1]
        first, second = (
            {sample["id"] for sample in rows_of(result.folder(n, "filter") / "pool.parquet")} for n in (0, 1)
        )
        assert second - first, "the task is meant to re-admit some"
        figures = ui.open_artifact(loop, "round-1")
        assert figures["Pool"] == str(row["pool"])
        assert figures["Kept for the next round"] == str(row["kept"])
        assert figures["Of those, re-admitted"] == str(len(second - first))
        assert sum(int(count) for what, count in figures.items() if what.startswith("Dropped")) == 24 - row["kept"]
        assert figures["Validation score"] == figures[f"validation/{SHOWN}"] == f"{row['validation']:.3f}"
        assert figures["Training: tokens"].startswith(f"{row['training']['generated_tokens']} generated")
        histogram = page.get_by_alt_text("Samples in each tenth of the score")
        assert sum(map(int, re.findall(r"\d+", histogram.get_attribute("alt")))) == 24
        wait_for(lambda: histogram.evaluate("image => image.naturalWidth"), seconds=30)
        ui.require_only_text()
        page.get_by_role("link", name="the whole run").click()
        ui.shows(f"loop {name}")
        page.goto("about:blank")
        page.goto(re.search(r"MLflow UI: +(\S+)", shell.output())[1])
        ui.shows(f"loop {name}")
        ui.shows("eval/score")

    of_loop = ui.api("artifacts/filter", artifacts={"flow_run_id": {"any_": [loop]}})
    keys = [artifact["key"] for artifact in of_loop if artifact["type"] and not artifact["task_run_id"]]
    assert keys == ["progress", "rounds", "round-0", "round-1"], "they come in order, and a retry repeats none"
    logs = ui.api("logs/filter", logs={"flow_run_id": {"any_": [loop, live]}})
    [of_shard] = {
        log["task_run_id"] for log in logs if log["flow_run_id"] == live and log["message"].startswith("shard-0: ")
    }
    assert ui.api(f"task_runs/{of_shard}")["name"] == "round 1 infer shard 0"
    in_terminal = [failed, shell("logs", name, "--workers").stdout, shell("why", f"train0 {HOSTILE}", name).stdout]
    for text in [*in_terminal, "\n".join(log["message"] for log in logs)]:
        assert SHOWN in text
        assert "\x1b" not in text
        assert SECRET not in text


def test_warnings_and_tables_show_users_text_as_text_in_both_of_prefects_uis(served):
    text = f"{HOSTILE} ![i](http://evil.test/i.png) www.evil.test me@evil.test *a* _b_ ~~c~~ &lt; $d$ \\| #"
    shown = text.replace(HOSTILE, SHOWN)
    figures = {"round": 0, "pool": 9, "kept": 5, "dropped": {"too_easy": 4}, "validation": 0.5, "path": ""}
    sets = {"validation_sets": {}, "validation_sources": {f"{text}\n\n# x": 0.25}}
    row = RoundSummary(**figures, **sets, accepted=False, warnings=[text])
    view = RoundView(row, 0, Histogram([1] * 5 + [0] * 5, [0] * 9 + [4], 0), {})
    # An arm is named by the last part of its policy's path.
    policy = "<script>alert(1) [a](evil.test) | <b>b \x1b[31m.py:mine"
    arm = Arm(name=policy, test=0.5, compute=Compute(), compute_to_target=None, difference=None, runs=[])
    comparison = Comparison(config="", by="tokens", test_samples=1, test_at_start=0, target=None, arms=[arm])
    with browser_page() as page:
        ui = PrefectUi(page, served[0])
        round_page = ui.api("artifacts/", type="markdown", data=view.page())["id"]
        table = ui.api("artifacts/", type="markdown", data=comparison_page(comparison))["id"]
        for version in ("/v2", ""):
            page.goto(f"{ui.root}{version}/artifacts/artifact/{round_page}")
            assert ui.figures()[f"{shown} # x"] == "0.250"
            ui.shows(f"Warning: {shown}")
            ui.require_only_text()
            page.goto(f"{ui.root}{version}/artifacts/artifact/{table}")
            assert printable(policy) in ui.figures()
            ui.require_only_text()


def test_a_run_is_created_although_another_write_is_under_way(served):
    shell, _ = served
    ui = PrefectUi(None, shell)
    path = f"deployments/{ui.api('deployments/name/filter-loop/filter-loop')['id']}/create_flow_run"
    with closing(sqlite3.connect(shell.home / "prefect/prefect.db", timeout=60)) as other, ThreadPoolExecutor() as pool:
        other.execute("BEGIN IMMEDIATE")
        # Like the form, and unlike Prefect's client, this does not try again.
        created = pool.submit(ui.api, path, state=NEVER)
        wait([created], timeout=2)
        other.commit()
        assert created.result()["state_type"] == "SCHEDULED"


def test_a_secret_among_a_deployments_parameters_is_not_stored(served):
    shell, _ = served
    ui = PrefectUi(None, shell)
    path = f"deployments/{ui.api('deployments/name/filter-loop/filter-loop')['id']}/create_flow_run"
    run = ui.api(path, state=NEVER, parameters={"overrides": ["reward.options.api_key=typed-4711"]})
    assert "FILTERLOOP_SECRET_REWARD_API_KEY" in ui.api(f"flow_runs/{run['id']}")["parameters"]["overrides"][0]
    assert not files_with("typed-4711", shell.folder)


@pytest.mark.slow
def test_a_secret_among_a_deployments_parameters_reaches_the_reward_also_on_a_retry(served):
    shell = served[0].with_variables(PREFECT_API_URL=re.search(r"PREFECT_API_URL=(\S+)", served[0].output())[1])
    (shell.folder / "keyed.py").write_text(
        "def judge(completions, api_key):\n"
        "    assert api_key[::-1] == '5180-depyt' and open('judge.txt').read() == 'up', api_key\n"
        "    return [0.5] * len(completions)"
    )
    (shell.folder / "judge.txt").write_text("down")
    overrides = json.dumps(["reward={name: keyed.py:judge, options: {api_key: typed-0815}}"])
    parameters = ["-p", "config=smoke", "-p", f"overrides={overrides}"]
    shell("deployment", "run", "score/score", *parameters, "--watch", program="prefect", status=1)
    failed = shell("status", "--json").json
    assert "AssertionError: [FILTERLOOP_SECRET_REWARD_API_KEY]" in failed["reason"]
    (shell.folder / "judge.txt").write_text("up")
    shell("flow-run", "retry", failed["flow_run"], program="prefect")
    wait_for(lambda: prefect_states(shell, failed["flow_run"])[0] in ("Completed", "Failed"))
    assert shell("status", failed["run"], "--json").json["state"] == "completed"
    assert not files_with("typed-0815", shell.folder)


def files_with(secret, folder):
    return [file for file in folder.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]


def test_a_workers_late_report_of_a_crash_does_not_undo_a_retry(served):
    ui = PrefectUi(None, served[0])
    deployment = ui.api("deployments/name/filter-loop/filter-loop")["id"]
    run = ui.api(f"deployments/{deployment}/create_flow_run", state=NEVER)["id"]
    for message, state in (("Flow run infrastructure exited with status -9.", "SCHEDULED"), ("Another.", "CRASHED")):
        ui.api(f"flow_runs/{run}/set_state", state={"type": "CRASHED", "message": message})
        assert ui.api(f"flow_runs/{run}")["state_type"] == state


def test_every_deployments_form_explains_each_field(served):
    deployments = PrefectUi(None, served[0]).api("deployments/filter", limit=100)
    assert {one["name"] for one in deployments} == {"filter-loop", "compare", "score", "prepare", "align", "evaluate"}
    for one in deployments:
        fields = one["parameter_openapi_schema"]["properties"]
        assert one["description"]
        assert fields
        assert [name for name, field in fields.items() if not field.get("description")] == []


def test_prefect_refuses_the_name_said_once(served):
    shell, _ = served
    refusal = shell("deployment", "run", "filter-loop", program="prefect", status=1)
    assert "<flow-name>/<deployment-name>" in refusal.stdout + refusal.stderr


def test_both_pages_are_served_on_loopback_only(served):
    shell, up = served
    for url in re.findall(r"UI: +(\S+)", shell.output()):
        assert "<html" in httpx.get(url, auth=shell.auth, trust_env=False, follow_redirects=True).text
    addresses = listening_addresses(up.pid)
    assert len(addresses) >= 2
    assert {address.ip for address in addresses} == {"127.0.0.1"}


def test_both_servers_refuse_whoever_lacks_the_password(served):
    shell, _ = served
    prefect, mlflow = re.findall(r"UI: +(\S+)", shell.output())
    experiments = f"{mlflow}/ajax-api/2.0/mlflow/experiments/search?max_results=1"
    for url in (f"{prefect}/api/admin/version", mlflow, experiments):
        tried = (None, ("filterloop", "a-guess"), shell.auth)
        assert [httpx.get(url, auth=auth, trust_env=False).status_code for auth in tried] == [401, 401, 200]


def test_the_password_is_only_in_two_files_that_only_their_owner_can_read(served):
    shell, up = served
    secret = shell.auth[1]
    modes = {file: file.stat().st_mode & 0o777 for file in files_with(secret, shell.folder)}
    assert modes == {shell.folder / "prefect.toml": 0o600, shell.home / "prefect/password": 0o600}
    assert secret not in repr([process.cmdline() for process in family(psutil.Process(up.pid))])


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
