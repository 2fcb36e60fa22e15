"""PostgreSQL behind MLflow and Prefect, artifacts in S3, and a password on Prefect."""

import re
import shutil
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
import pytest
from mlflow.store.artifact.s3_artifact_repo import _cached_get_s3_client

from common import weights_of
from filterloop.errors import BadInput, RetryableError
from filterloop.launch.servers.services import Address
from filterloop.store.databases import require_prefect_database
from filterloop.store.home import Home
from filterloop.store.tracking.mlflow import Tracking
from shell import Shell, listening_addresses, serving, wait_for
from store_servers import S3, Postgres, mlflow_server, postgres_server, s3_server

pytestmark = pytest.mark.slow

PREFECT_PASSWORD = "made-up-for-prefect"
WRONG = "made-up-and-wrong"
SECRETS = [Postgres.password, quote(Postgres.password, safe=""), S3.secret, PREFECT_PASSWORD, WRONG]


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


def shell_in(folder, variables):
    folder.mkdir()
    return Shell(folder, variables)


def files_in(folder):
    return {str(file): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def command_lines_under(pid):
    family = {process.pid for process in psutil.Process(pid).children(recursive=True)}
    return [process.info["cmdline"] for process in psutil.process_iter(["cmdline"]) if process.pid in family]


def assert_no_secret(contents):
    assert contents
    as_bytes = {name: text.encode() if isinstance(text, str) else text for name, text in contents.items()}
    assert [(name, secret) for name, text in as_bytes.items() for secret in SECRETS if secret.encode() in text] == []


def assert_same_from_the_cache(second, first, weights, home):
    assert second.stages("computed") == []
    assert (second.json["test"], second.json["baseline"]) == (first["test"], first["baseline"])
    assert Path(second.json["rounds"][-1]["path"]).is_relative_to(home)
    assert weights_of(second.json["rounds"][-1]["path"]) == weights


@pytest.mark.loop
def test_up_and_run_share_a_store_and_no_password_is_written(tmp_path, postgres, s3):
    variables = s3.variables | {
        "no_proxy": "127.0.0.1,127.0.0.2",
        "MLFLOW_TRACKING_URI": postgres.create("mlflow", "psycopg"),
        "MLFLOW_DEFAULT_ARTIFACT_ROOT": s3.create("direct"),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": postgres.create("prefect", "asyncpg"),
    }
    password = {"PREFECT_SERVER_API_AUTH_STRING": f"me:{PREFECT_PASSWORD}"}
    one, two = (shell_in(tmp_path / name, variables | password) for name in ("one", "two"))
    stranger = Shell(one.folder, variables)
    member = stranger.with_variables(PREFECT_API_AUTH_STRING=f"me:{PREFECT_PASSWORD}")
    seen = {}

    with serving(one, "--host", "127.0.0.2") as up:
        member("deployment", "run", "filter-loop/filter-loop", "-p", "config=smoke", program="prefect")
        wait_for(lambda: list(one.home.glob("work/*/output/jobs/*/worker.log")), seconds=400)
        seen["command lines"] = repr(command_lines_under(up.pid))
        assert "filterloop.workers" in seen["command lines"]
        # Prefect's worker may listen too, for its flow run's process, on loopback and behind a token.
        addresses = sorted(address.ip for address in listening_addresses(up.pid))
        assert addresses in (["127.0.0.2"] * 2, ["127.0.0.1", *["127.0.0.2"] * 2])
        seen["prefect.toml"] = (one.folder / "prefect.toml").read_text()
        one("logs", "--follow")
        first = one("status", "--json").json
        assert first["state"] == "completed", first["reason"]
        assert member.run("smoke").stages("computed") == []
        assert "Set PREFECT_API_AUTH_STRING" in stranger("run", "smoke", status=2).stderr
        ui = re.search(r"MLflow UI: +(\S+)", one.output())[1]
        assert httpx.get(ui, trust_env=False).status_code == httpx.codes.UNAUTHORIZED
        query = {"run_id": first["stages"][-1]["mlflow_run"], "path": "key.json"}
        assert httpx.get(f"{ui}/get-artifact", params=query, auth=one.auth, trust_env=False).json()["stage"] == "test"
        assert up.poll() is None
    weights = weights_of(first["rounds"][-1]["path"])
    seen |= files_in(one.folder)
    shutil.rmtree(one.folder)

    second = two.run("smoke")
    assert_same_from_the_cache(second, first, weights, two.home)
    assert two("gc", "--keep", 0, "--yes", "--json").json["freed_bytes"] > 0
    assert not second.folder(0, "infer").exists()
    assert_same_from_the_cache(two.run("smoke"), first, weights, two.home)

    loops = postgres.query("mlflow", "SELECT status FROM runs WHERE name LIKE 'loop %'")
    flows = postgres.query("prefect", "SELECT state_name FROM flow_run WHERE parent_task_run_id IS NULL")
    assert (loops, flows) == ([("FINISHED",)] * 4, [("Completed",)] * 4)
    assert weights[0] in s3.contents("direct").values()
    seen |= files_in(two.folder)
    assert not [name for name in seen if name.endswith(".db") or "mlruns" in name]
    records = {name: postgres.dump(name) for name in ("mlflow", "prefect")}
    assert_no_secret(seen | records | s3.contents("direct") | {"output": second.stdout + second.stderr})


@pytest.mark.loop
def test_behind_a_users_mlflow_server_runs_need_no_credentials(tmp_path, postgres, s3, prefect_server):
    address = Address.free()
    stores = {
        "MLFLOW_BACKEND_STORE_URI": postgres.create("served"),
        "MLFLOW_ARTIFACTS_DESTINATION": s3.create("served"),
    }
    variables = prefect_server | {"MLFLOW_TRACKING_URI": address.url, "AWS_EC2_METADATA_DISABLED": "true"}
    one, two = (shell_in(tmp_path / name, variables) for name in ("one", "two"))
    with mlflow_server(tmp_path, address, **stores, **s3.variables):
        first = one.run("smoke", "rounds=1").json
        weights = weights_of(first["rounds"][-1]["path"])
        shutil.rmtree(one.folder)
        assert_same_from_the_cache(two.run("smoke", "rounds=1"), first, weights, two.home)
    assert weights[0] in s3.contents("served").values()
    assert postgres.query("served", "SELECT status FROM runs WHERE name LIKE 'loop %'") == [("FINISHED",)] * 2


@pytest.mark.loop
@pytest.mark.parametrize(
    ("command", "variable", "driver"),
    [("run", "PREFECT_API_DATABASE_CONNECTION_URL", "asyncpg"), ("up", "MLFLOW_TRACKING_URI", "psycopg")],
)
def test_a_command_explains_a_wrong_database_password(tmp_path, postgres, command, variable, driver):
    shell = Shell(tmp_path, {variable: postgres.url("postgres", driver, password=WRONG)})
    arguments = ["smoke"] if command == "run" else ["--port", Address.free().port]
    said = shell(command, *arguments, status=2).stderr
    assert 'password authentication failed for user "loop"' in said
    assert "Traceback" not in said
    assert_no_secret(files_in(tmp_path) | {"output": said})


@pytest.fixture
def open_store(tmp_path, monkeypatch, s3):
    def open_with(**variables):
        for name, value in (s3.variables | variables).items():
            monkeypatch.setenv(name, value)
        # MLflow and boto3 keep their first credentials.
        monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
        _cached_get_s3_client.cache_clear()
        return Tracking(Home(tmp_path))

    return open_with


def test_each_fault_of_a_database_is_named(postgres, open_store):
    for check, driver in (
        (lambda url: open_store(MLFLOW_TRACKING_URI=url), "psycopg"),
        (require_prefect_database, "asyncpg"),
    ):
        with pytest.raises(BadInput, match='database "absent" does not exist'):
            check(postgres.url("absent", driver))
        with pytest.raises(BadInput, match="password authentication failed"):
            check(postgres.url("postgres", driver, password=WRONG))
        with pytest.raises(RetryableError, match=r"Cannot use \w+'s database postgresql\+\w+://127.0.0.1:\d+/postgres"):
            check(postgres.url("postgres", driver).replace(str(postgres.port), str(Address.free().port)))


def test_a_database_that_is_away_for_a_while_is_worth_a_retry(postgres, open_store, s3):
    tracking = open_store(MLFLOW_TRACKING_URI=postgres.create("away"), MLFLOW_DEFAULT_ARTIFACT_ROOT=s3.create("away"))
    run = tracking.start_stage("train", "key", {}, loop="loop")
    postgres.stop()
    try:
        for _ in ("an open connection", "a new one"):
            with pytest.raises(RetryableError):
                tracking.end(run, "FINISHED")
    finally:
        postgres.start()
    tracking.end(run, "FINISHED")
    assert tracking.runs_with_key("key", since=0) == [(run, True)]


def test_each_fault_of_a_bucket_is_named_and_none_sticks_to_the_experiment(open_store, s3, tmp_path, monkeypatch):
    root = s3.create("faults")
    with pytest.raises(BadInput, match="There is no bucket for s3://mistyped/a"):
        open_store(MLFLOW_DEFAULT_ARTIFACT_ROOT="s3://mistyped/a")
    for variable in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        with pytest.raises(BadInput, match=f"No access to {root} .*{variable}"):
            open_store(MLFLOW_DEFAULT_ARTIFACT_ROOT=root, **{variable: WRONG})
    with pytest.raises(RetryableError, match=f"Cannot reach {root} .*MLFLOW_S3_ENDPOINT_URL"):
        open_store(MLFLOW_S3_ENDPOINT_URL=Address.free().url)

    tracking = open_store()
    run = tracking.start("loop", {}, {})
    tracking.upload(run, Path(__file__), Path())
    assert list(s3.contents("faults").values()) == [Path(__file__).read_bytes()]
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", Address.free().url)
    with pytest.raises(RetryableError, match="Cannot reach"):
        tracking.upload(run, Path(__file__), Path())
    with pytest.raises(RetryableError, match="Cannot reach"):
        tracking.download(run, tmp_path)
