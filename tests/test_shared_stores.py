"""A store on a network file system, which a mount table of our own stands for, and faulty database settings."""

import errno
import os
import socket
import sys
from contextlib import ExitStack

import pytest
from filelock import FileLock

from filterloop.cli import prefect_server
from filterloop.config.operation import StoreConfig
from filterloop.errors import BadInput
from filterloop.files import mounts
from filterloop.files.hashing import file_digest
from filterloop.store import file_systems
from filterloop.store.cache import StageCache
from filterloop.store.databases import require_mlflow_database, require_prefect_database, require_separate_databases
from filterloop.store.digests import Digests
from filterloop.store.file_systems import new_warnings
from filterloop.store.home import Home
from filterloop.store.manifest import find_damage, write_manifest
from filterloop.store.relocation import open_home
from filterloop.store.tracking import Tracking
from shell import Shell, serving, wait_for

NFS = "nfs4 filer:/export rw,vers=4.2,local_lock=none"


def mount_line(device, described):
    return f"36 35 {os.major(device)}:{os.minor(device)} / /mnt/team\\040folder rw,noatime shared:1 - {described}\n"


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Makes the temporary folder seem to lie on such a file system."""

    def as_if(described, device=None):
        (tmp_path / "mounts").write_text(mount_line(device or tmp_path.stat().st_dev, described))
        mounts.mount_of_device.cache_clear()

    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mounts")
    yield as_if
    mounts.mount_of_device.cache_clear()


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = Home(tmp_path / "home")
    monkeypatch.setenv("FILTERLOOP_HOME", str(home.folder))
    monkeypatch.setenv("PREFECT_HOME", str(home.folder / "prefect"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr(file_systems, "_already_given", set())
    return home


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this table")
def test_the_real_mount_table_is_understood():
    assert mounts.mount_of(mounts.MOUNT_TABLE / "not/there").kind == "proc"


@pytest.mark.parametrize("described", [NFS, "lustre 10.0.0.1@o2ib:/scratch rw,flock", "fuse.sshfs me@host:/ rw"])
def test_each_sqlite_database_on_a_network_gets_one_warning(home, mount, described):
    mount(described)
    home.note_prefect_sqlite_file(home.folder / "prefect/prefect.db")
    mlflow, prefect = new_warnings(home)
    assert f"{home.database} is on a network file system" in mlflow
    assert "MLFLOW_TRACKING_URI=postgresql+psycopg://" in mlflow
    assert f"{home.folder}/prefect/prefect.db" in prefect
    assert "PREFECT_SERVER_DATABASE_CONNECTION_URL=postgresql+asyncpg://" in prefect
    assert new_warnings(home) == []


def test_a_local_disk_gets_no_warning(home, mount):
    mount("ext4 /dev/sda1 rw")
    home.note_prefect_sqlite_file(home.folder / "prefect/prefect.db")
    assert new_warnings(home) == []


@pytest.mark.parametrize("uri", ["postgresql://me@host/mlflow", "http://host:5000", "sqlite:////proc/elsewhere.db"])
def test_databases_that_lie_elsewhere_get_no_warning(home, mount, monkeypatch, uri):
    mount(NFS)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    home.note_prefect_sqlite_file(None)
    assert new_warnings(home) == []
    home.note_prefect_sqlite_file(home.folder / "prefect/prefect.db")
    monkeypatch.delenv("PREFECT_HOME")
    assert new_warnings(home) == [], "this process uses a server of the user's"


@pytest.mark.parametrize(("kind", "option"), [("lustre", "localflock"), ("nfs", "local_lock=all")])
def test_locks_that_other_hosts_do_not_see_get_a_warning(home, mount, monkeypatch, tmp_path, kind, option):
    mount(f"{kind} filer:/export rw,{option}")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://host:5000")
    own, shared = new_warnings(home, str(tmp_path / "shared"))
    assert f"{home.folder} is mounted with `{option}`" in own
    assert f"{tmp_path}/shared is mounted with `{option}`" in shared


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def test_a_file_system_that_refuses_locks_is_refused(home, monkeypatch, tmp_path, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)
    with pytest.raises(BadInput, match=r"home refuses file locks .* Set FILTERLOOP_HOME .* `flock`"):
        open_home(create=True)
    with pytest.raises(BadInput, match=r"team refuses file locks .* Set store\.shared_folder"):
        StageCache(home, StoreConfig(shared_folder=str(tmp_path / "team")), None, Digests(home), print)
    assert list(tmp_path.iterdir()) == []


class SeenAs:
    """A file as another host sees it: under another device number, and with nothing to read."""

    def __init__(self, file, device):
        real = file.stat()
        fields = (real.st_mode, real.st_ino, device, *real[3:])
        self.stat = lambda: os.stat_result(
            fields, {name: getattr(real, name) for name in ("st_mtime_ns", "st_ctime_ns")}
        )

    def open(self, mode):
        raise LookupError("it was read again")


def test_a_file_on_the_network_is_read_by_only_one_host(tmp_path, mount):
    (file := tmp_path / "video").write_text("frames")
    mount(NFS)
    digest = file_digest(file, tmp_path / "notes")
    mount(NFS, device=os.makedev(0, 999))
    assert file_digest(SeenAs(file, os.makedev(0, 999)), tmp_path / "notes") == digest
    mount(NFS.replace("filer", "another"))
    with pytest.raises(LookupError):
        file_digest(SeenAs(file, file.stat().st_dev), tmp_path / "notes")


@pytest.mark.parametrize(("notes_on", "is_trusted"), [(NFS, False), ("ext4 /dev/sda1 rw", True)])
def test_a_note_on_a_local_file_is_for_its_host_alone_if_hosts_share_notes(
    tmp_path, mount, monkeypatch, notes_on, is_trusted
):
    (file := tmp_path / "video").write_text("frames")
    mount(notes_on)
    local = SeenAs(file, os.makedev(8, 999))
    local.open = file.open
    first = file_digest(local, tmp_path / "notes")
    file.write_text("others")
    monkeypatch.setattr(socket, "gethostname", lambda: "another-host")
    assert (file_digest(local, tmp_path / "notes") == first) == is_trusted


def test_what_nfs_leaves_of_a_removed_file_is_no_part_of_a_stage(home, tmp_path):
    (remnant := tmp_path / ".nfs00000000012ab34c00000001").write_text("")
    write_manifest(tmp_path, Digests(home))
    remnant.unlink()
    assert find_damage(tmp_path, Digests(home)) is None


@pytest.mark.parametrize(
    ("url", "host", "is_used"),
    [
        ("http://127.0.0.1:4200/api", socket.gethostname(), True),
        ("http://127.0.0.1:4200/api", "another-host", False),
        ("http://login-node:4200/api", "another-host", True),
    ],
    ids=["here", "loopback-elsewhere", "named-elsewhere"],
)
def test_up_on_another_hosts_loopback_is_not_looked_for_here(home, monkeypatch, url, host, is_used):
    monkeypatch.setattr(prefect_server, "is_healthy", lambda url: True)
    (home.subfolder("prefect") / "api-url").write_text(f"{url}\n{host}")
    with FileLock(home.lock("up")):
        assert prefect_server.running_api_url(home) == (url if is_used else None)


def test_a_missing_driver_is_named(home, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(BadInput, match=r"Install filterloop\[postgres\]"):
        require_mlflow_database("postgresql+psycopg://me@127.0.0.1/mlflow")
    with pytest.raises(BadInput, match=r"must name Prefect's driver, as in postgresql\+asyncpg://"):
        require_prefect_database("postgresql://me@127.0.0.1/prefect")


@pytest.mark.parametrize("url", ["postgresql://me:hu@sh@host/db", "postgresql://me:hush/db", "postgres://me:hush@host"])
def test_a_faulty_address_is_refused_without_being_shown(url):
    with pytest.raises(BadInput, match="MLFLOW_TRACKING_URI is not an address like") as refusal:
        require_mlflow_database(url)
    assert "sh" not in str(refusal.value)


def test_one_database_for_both_is_refused(monkeypatch):
    monkeypatch.setenv("PREFECT_API_DATABASE_CONNECTION_URL", "postgresql+asyncpg://me@host:5432/both")
    require_separate_databases("postgresql://me@host/mlflow")
    with pytest.raises(BadInput, match="both name the database 'both'"):
        require_separate_databases("postgresql://me@host/both")


def test_an_artifact_root_counts_for_a_new_experiment_and_is_never_ignored(home, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DEFAULT_ARTIFACT_ROOT", str(tmp_path / "root"))
    tracking = Tracking(home)
    assert tracking.local_artifacts(tracking.start("loop", {}, {})).is_relative_to(tmp_path / "root")
    monkeypatch.setenv("MLFLOW_DEFAULT_ARTIFACT_ROOT", str(tmp_path / "another"))
    with pytest.raises(BadInput, match=f"keeps its artifacts in {tmp_path}/root"):
        Tracking(home)
    monkeypatch.setenv("MLFLOW_DEFAULT_ARTIFACT_ROOT", "s3://bucket/artifacts")
    for module in ("boto3", "botocore.exceptions"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(BadInput, match=r"Install filterloop\[s3\]"):
        Tracking(home)


@pytest.mark.slow
@pytest.mark.loop
def test_run_up_and_deployment_runs_each_warn_once_and_up_takes_two_runs(tmp_path):
    (tmp_path / "mounts").write_text(mount_line(tmp_path.stat().st_dev, NFS))
    (tmp_path / "sitecustomize.py").write_text(
        f"from filterloop.files import mounts\nmounts.MOUNT_TABLE = mounts.Path('{tmp_path}/mounts')"
    )
    (tmp_path / "project").mkdir()
    shell = Shell(tmp_path / "project", {"PYTHONPATH": str(tmp_path)})

    def warned_of(text):
        return [text.count(f"{owner}'s SQLite database {shell.home}") for owner in ("MLflow", "Prefect")]

    assert warned_of(shell.run("smoke", "rounds=1").stderr) == [1, 1]
    with serving(shell, "--runs", 2), ExitStack() as held:
        assert warned_of(shell.output()) == [1, 1]
        # Both runs then wait at their first stage.
        for lock in shell.home.glob("locks/*-*.lock"):
            held.enter_context(FileLock(lock))
        parameters = ["-p", "config=smoke", "-p", 'overrides=["rounds=1"]']
        for _ in range(2):
            shell("deployment", "run", "filter-loop/filter-loop", *parameters, program="prefect")
        wait_for(lambda: sum("Waiting for" in log.read_text() for log in shell.home.glob("runs/*/run.log")) == 2)
        held.close()
        assert warned_of(shell("logs", "--follow").stdout) == [1, 1]
