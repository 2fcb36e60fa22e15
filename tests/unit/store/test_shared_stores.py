"""A store on a network file system, which a mount table of our own stands for, and faulty database settings."""

import errno
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from filelock import FileLock

from filterloop.api import prefect_server
from filterloop.config.operation import StoreConfig
from filterloop.errors import BadInput
from filterloop.files import mounts
from filterloop.files.hashing import file_digest
from filterloop.store.cache import StageCache
from filterloop.store.databases import (
    PREFECT_DATABASE,
    prefect_database_url,
    require_mlflow_database,
    require_prefect_database,
    require_separate_databases,
)
from filterloop.store.digests import Digests
from filterloop.store.file_systems import claim_database, claim_store, require_shared_locks, warning_about_locks
from filterloop.store.home import Home
from filterloop.store.manifest import find_damage, write_manifest
from filterloop.store.relocation import open_home
from filterloop.store.tracking.mlflow import Tracking
from shell import Shell, serving, wait_for

NFS = "nfs4 filer:/export rw,vers=4.2,local_lock=none"
HOLDING_THE_STORE = """
from filterloop.store.file_systems import claim_store
from filterloop.store.home import Home

claim_store(Home.locate())
print("held", flush=True)
input()
"""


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
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return home


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this table")
def test_the_real_mount_table_is_understood():
    assert mounts.mount_of(mounts.MOUNT_TABLE / "not/there").kind == "proc"


@pytest.fixture
def on_host(tmp_path, home):
    """Gives a shell on a host of that name, which sees the mount table of `mount`."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, socket\nfrom filterloop.files import mounts\n"
        f"mounts.MOUNT_TABLE = mounts.Path('{tmp_path}/mounts')\nsocket.gethostname = lambda: os.environ['HOST']"
    )
    variables = {"PYTHONPATH": str(tmp_path), "FILTERLOOP_HOME": str(home.folder)}
    return lambda name, **more: Shell(tmp_path, variables | {"HOST": name} | more)


@contextmanager
def claimed_by(shell):
    """A process there holds the store, and is then killed."""
    command = [sys.executable, "-c", HOLDING_THE_STORE]
    with subprocess.Popen(command, env=shell.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"held\n"
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("described", [NFS, "lustre 10.0.0.1@o2ib:/scratch rw,flock"])
def test_sqlite_on_a_network_is_used_by_one_host_at_a_time(home, mount, on_host, described):
    mount(described)
    with claimed_by(on_host("login-1")):
        with claimed_by(on_host("login-1")):
            pass
        with pytest.raises(BadInput, match=r"mlflow\.db .* 'login-1' has it.* MLFLOW_TRACKING_URI=postgresql"):
            claim_store(home)
    claim_store(home)
    assert "'login-1'" not in (refusal := on_host("login-1")("up", status=2).stderr)
    assert f"{socket.gethostname()!r} has it" in refusal


def test_prefects_database_is_kept_to_one_host_too(home, mount, on_host):
    mount(NFS)
    claim_database(PREFECT_DATABASE, prefect_database_url(home.folder / "prefect"))
    refusal = on_host("login-2", MLFLOW_TRACKING_URI="sqlite:////proc/elsewhere.db")("up", status=2).stderr
    assert f"Prefect's SQLite database {home.folder}/prefect/prefect.db" in refusal
    assert "PREFECT_SERVER_DATABASE_CONNECTION_URL=postgresql+asyncpg://" in refusal


@pytest.mark.parametrize(
    ("described", "uri", "note"),
    [
        ("fuse.sshfs me@host:/ rw", "", "mlflow/mlflow.db.host"),
        ("nfs filer:/export rw,nolock", "postgresql://me@host/mlflow", "locks/store.host"),
    ],
)
def test_without_shared_locks_a_store_stays_with_its_host(home, mount, on_host, monkeypatch, described, uri, note):
    mount(described)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with claimed_by(on_host("login-1", MLFLOW_TRACKING_URI=uri)):
        pass
    with pytest.raises(BadInput, match=f"delete {home.folder / note} once nothing runs there"):
        claim_store(home)
    (home.folder / note).unlink()
    claim_store(home)


@pytest.mark.parametrize(
    ("described", "uri"),
    [("ext4 /dev/sda1 rw", ""), (NFS, "postgresql://me@host/mlflow"), (NFS, "sqlite:////proc/elsewhere.db")],
)
def test_a_database_that_is_no_file_on_a_network_binds_no_host(home, mount, monkeypatch, described, uri):
    mount(described)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    claim_store(home)
    require_shared_locks(home, "slurm")
    assert list(home.folder.rglob("*.host")) == []


@pytest.mark.parametrize(("kind", "option"), [("lustre", "localflock"), ("nfs", "local_lock=all")])
def test_locks_that_other_hosts_do_not_see_keep_workers_on_this_one(home, mount, tmp_path, kind, option):
    mount(f"{kind} filer:/export rw,{option}")
    require_shared_locks(home, "local")
    with pytest.raises(BadInput, match=f"{home.folder} is mounted with `{option}`.* compute.launcher to local"):
        require_shared_locks(home, "slurm")
    assert f"{tmp_path}/shared is mounted with `{option}`" in warning_about_locks(str(tmp_path / "shared"))


@pytest.mark.lengthy
def test_a_database_elsewhere_keeps_its_artifacts_in_the_store(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/elsewhere.db")
    tracking = Tracking(home)
    assert tracking.local_artifacts(tracking.start("run", {}, {})).is_relative_to(home.artifacts)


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


def test_one_database_for_both_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("PREFECT_API_DATABASE_CONNECTION_URL", "postgresql+asyncpg://me@host:5432/both")
    prefect_url = prefect_database_url(tmp_path)
    require_separate_databases("postgresql://me@host/mlflow", prefect_url)
    with pytest.raises(BadInput, match="both name the database 'both'"):
        require_separate_databases("postgresql://me@host/both", prefect_url)


@pytest.mark.lengthy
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
def test_on_nfs_up_takes_two_runs_and_another_host_runs_only_before_or_after(mount, on_host):
    mount(NFS)
    shell, other = on_host("login-1"), on_host("login-2")
    other.run("smoke", "rounds=1")
    with serving(shell, "--runs", 2), ExitStack() as held:
        assert "'login-1' has it" in other.run("smoke", status=2).stderr
        # Both runs then wait at their first stage.
        for lock in shell.home.glob("locks/*-*.lock"):
            held.enter_context(FileLock(lock))
        parameters = ["-p", "config=smoke", "-p", 'overrides=["rounds=1"]']
        for _ in range(2):
            shell("deployment", "run", "filter-loop/filter-loop", *parameters, program="prefect")
        wait_for(lambda: sum("Waiting for" in log.read_text() for log in shell.home.glob("runs/*/run.log")) == 2)
        held.close()
        shell("logs", "--follow")
        assert other("status", "--json").json["state"] == "completed"
    assert other.run("smoke", "rounds=1").stages("computed") == []
