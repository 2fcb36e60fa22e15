"""The generated password and its files. test_up.py tries it on the servers of `up`."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from filterloop.api import prefect_server
from filterloop.api.passwords import generate_unless_given, password_file, pointing_prefect_at, saved_password
from filterloop.errors import BadInput
from filterloop.launch.servers.services import CLIENT_PASSWORD, SERVER_PASSWORD
from filterloop.store.home import Home
from shell import Shell

UP = "http://127.0.0.1:4200/api"
RUN_WITH_A_SERVER_OF_ITS_OWN = """
import os, httpx
from filterloop.api.prefect_server import running_flows
from filterloop.store.home import Home

with running_flows(Home.locate()) as get_ready:
    from prefect import get_client

    get_ready()
    assert httpx.get(os.environ["PREFECT_API_URL"] + "/admin/version", trust_env=False).status_code == 401
    assert get_client(sync_client=True).hello().is_success
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    return Home(tmp_path / "home")


def test_the_password_lasts_until_others_could_have_read_it(home, tmp_path):
    first = generate_unless_given(home)
    assert generate_unless_given(home) == saved_password(home) == first != generate_unless_given(Home(tmp_path / "b"))
    password_file(home).chmod(0o640)
    assert generate_unless_given(home) not in (first, None)
    assert password_file(home).stat().st_mode & 0o777 == 0o600


def test_git_does_not_take_the_password(home):
    generate_unless_given(home)
    subprocess.run(["git", "init", "-q"], check=True)
    assert subprocess.run(["git", "check-ignore", "-q", password_file(home)]).returncode == 0


def test_git_does_not_pick_up_the_password_in_prefects_settings(home, tmp_path, monkeypatch):
    subprocess.run(["git", "init", "-q"], check=True)
    (tmp_path / "my [runs]").mkdir()
    monkeypatch.chdir(tmp_path / "my [runs]")
    with pointing_prefect_at(UP, "me:made-up"):
        assert "made-up" in Path("prefect.toml").read_text()
        assert subprocess.check_output(["git", "status", "--porcelain", "."]) == b""


def test_the_users_own_password_wins_and_is_written_nowhere(home, tmp_path):
    generate_unless_given(home)
    os.environ[SERVER_PASSWORD] = "me:made-up"
    with pointing_prefect_at(UP, generate_unless_given(home)):
        assert tomllib.loads((tmp_path / "prefect.toml").read_text()) == {"api": {"url": UP}}
    assert not password_file(home).exists()


def test_a_file_system_that_ignores_permissions_gets_no_password(home, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "touch", lambda path, **options: (path.write_text(""), path.chmod(0o755)))
    with pytest.raises(BadInput, match=f"cannot keep a password. Set {SERVER_PASSWORD}"):
        generate_unless_given(home)
    with pointing_prefect_at(UP, "me:made-up") as is_found_here:
        assert not is_found_here
        assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == [".gitignore"]


@pytest.mark.parametrize(
    ("named", "is_given"),
    [("", True), (UP, True), ("http://localhost:4200/api/", True), ("http://127.0.0.1:9/api", False)],
)
def test_a_run_gives_the_password_to_the_server_of_up_and_to_no_other(home, monkeypatch, named, is_given):
    monkeypatch.setattr(prefect_server, "running_api_url", lambda home: UP)
    os.environ["PREFECT_API_URL"] = named
    with pointing_prefect_at(UP, password := generate_unless_given(home)), prefect_server._prefect_server(home):
        assert os.environ[CLIENT_PASSWORD] == (password if is_given else "")


@pytest.mark.slow
def test_the_server_that_a_run_starts_admits_only_that_run(tmp_path):
    environment = Shell(tmp_path, {"PREFECT_SERVER_ANALYTICS_ENABLED": "false"}).environment
    command = [sys.executable, "-c", RUN_WITH_A_SERVER_OF_ITS_OWN]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
