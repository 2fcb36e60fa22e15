"""`prepare --copy-to`, against a real S3 server on loopback and a file system that writes in place."""

import random
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from click.testing import CliRunner
from fsspec.implementations.local import LocalFileSystem

from common import write_jsonl
from filterloop.cli.main import main
from filterloop.errors import BadInput, StageFailed
from filterloop.launch.servers.services import LOOPBACK
from filterloop.store.remote import Destination
from prepared_files import FILES, hh_rows, listing
from shell import Shell
from store_servers import s3_server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    pytest.importorskip("s3fs")
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def shell(s3, tmp_path):
    return Shell(tmp_path, s3.variables | {"AWS_ENDPOINT_URL": s3.variables["MLFLOW_S3_ENDPOINT_URL"]})


@contextmanager
def stalling_relay(url, most_bytes):
    """Passes requests on until that much has gone up. Gives its own URL, and an event for that moment."""
    has_stalled, is_over, sent = threading.Event(), threading.Event(), [0]

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((LOOPBACK, int(url.rpartition(":")[2]))) as server, suppress(OSError):
                while data := (side := select.select([self.request, server], [], [])[0][0]).recv(1 << 16):
                    (self.request if side is server else server).sendall(data)
                    sent[0] += len(data) * (side is not server)
                    if sent[0] > most_bytes:
                        has_stalled.set()
                        is_over.wait()
                        return

    with socketserver.ThreadingTCPServer((LOOPBACK, 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{relay.server_address[1]}", has_stalled
        finally:
            is_over.set()
            relay.shutdown()


def test_a_copy_to_s3_that_is_killed_leaves_the_earlier_one_and_the_next_is_whole(s3, shell, tmp_path):
    def made():
        return {f"hh/{name}": (tmp_path / "out" / name).read_bytes() for name in FILES}

    s3.create("pairs")
    command = ["prepare", "hh.jsonl", "--out", "out", "--copy-to", "s3://pairs/hh/", "--json"]
    write_jsonl(tmp_path / "hh.jsonl", hh_rows(4))
    assert shell(*command).json["copied_to"] == "s3://pairs/hh/"
    assert s3.contents("pairs") == (earlier := made())

    noise = random.Random(0)
    write_jsonl(tmp_path / "hh.jsonl", [row | {"chosen": noise.randbytes(5000).hex()} for row in hh_rows(100)])
    # The first file of 1 MB arrives, and the second does not.
    with stalling_relay(shell.variables["AWS_ENDPOINT_URL"], 1_400_000) as (url, has_stalled):
        process = shell.with_variables(AWS_ENDPOINT_URL=url).start(*command)
        try:
            assert has_stalled.wait(120), shell.output()
        finally:
            process.kill()
            process.wait()
    left = s3.contents("pairs")
    assert {name: left.pop(name) for name in earlier} == earlier
    assert [name.startswith("hh/sft/.train.parquet.") for name in left] == [True]

    shell(*command)
    assert s3.contents("pairs") == made() != earlier


@pytest.mark.slow
def test_s3s_refusal_is_explained_without_the_secret(shell, tmp_path):
    write_jsonl(tmp_path / "hh.jsonl", hh_rows(4))
    command = ["prepare", "hh.jsonl", "--out", "out", "--copy-to", "s3://pairs/hh"]
    wrong = shell.with_variables(AWS_SECRET_ACCESS_KEY="made-up-and-wrong")
    refusal = wrong(*command, status=2).stderr
    assert "PermissionError" in refusal
    assert "made-up-and-wrong" not in refusal
    assert f"The files in {tmp_path}/out are complete." in refusal


@pytest.mark.parametrize("fault", [ConnectionResetError, KeyboardInterrupt, None])
def test_where_files_grow_in_place_half_of_one_never_has_its_final_name(tmp_path, fault):
    seen = []

    class Failing(LocalFileSystem):
        protocol = "failing"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("failing://"))

        def put_file(self, local, remote):
            Path(remote).write_bytes(b"ha")
            seen.extend(file.name for file in (tmp_path / "copy").iterdir())
            if fault:
                raise fault

    fsspec.register_implementation("failing", Failing, clobber=True)
    (tmp_path / "a.parquet").write_bytes(b"half")
    with pytest.raises(KeyboardInterrupt if fault is KeyboardInterrupt else StageFailed):
        Destination(f"failing://{tmp_path}/copy").copy(tmp_path, ["a.parquet"])
    assert [name.startswith(".") for name in seen] == [True]
    assert not listing(tmp_path / "copy")


@pytest.mark.parametrize("content", [b"", b"the user's own", pd.DataFrame({"a": [1]}).to_parquet()], ids=range(3))
def test_a_copy_replaces_only_what_prepare_wrote(tmp_path, content):
    file, theirs = write_jsonl(tmp_path / "hh.jsonl", hh_rows(4)), tmp_path / "copy/rm/test.parquet"
    command = ["prepare", str(file), "--out", str(tmp_path / "out"), "--copy-to", str(tmp_path / "copy")]
    assert [CliRunner().invoke(main, command).exit_code for _ in range(2)] == [0, 0]
    theirs.write_bytes(content)
    done = CliRunner().invoke(main, command)
    assert (done.exit_code, theirs.read_bytes()) == (2, content)
    assert f"{theirs} is there already" in done.stderr


def test_a_folder_under_a_files_name_is_left_alone(tmp_path):
    (tmp_path / "a.parquet").write_bytes(b"whole")
    (tmp_path / "copy/a.parquet").mkdir(parents=True)
    with pytest.raises(BadInput, match="is a folder"):
        Destination(f"{tmp_path}/copy").copy(tmp_path, ["a.parquet"])


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("memory://ann:hunter2@folder/a", "no password or query"),
        ("memory://folder/a?signature=hunter2", "no password or query"),
        ("s4://folder", "Protocol not known"),
    ],
)
def test_a_url_of_no_use_is_refused_before_any_work(tmp_path, url, cause):
    file = write_jsonl(tmp_path / "hh.jsonl", hh_rows(4))
    done = CliRunner().invoke(main, ["prepare", str(file), "--out", str(tmp_path / "out"), "--copy-to", url])
    assert (done.exit_code, cause in done.stderr, "hunter2" in done.output) == (2, True, False)
    assert not (tmp_path / "out").exists()
