"""Faults of the Hub, which is a stand-in on loopback, as the real huggingface_hub reports them."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from shell import Shell

pytestmark = pytest.mark.lengthy

COMMIT = "c" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights", "train.csv": b"prompt\nWhen?"}
FILES |= {"additional_chat_templates/tool_use.jinja": b"tools", "original/model.safetensors": b"again"}
HANG_UP = None

# The library reads its address on import, so it needs a process of its own. Pauses are noted there, and not made.
FETCH = """
import json, sys, time
from pathlib import Path
from filterloop.data.io.sources import find_files
from filterloop.errors import FilterloopError
from filterloop.store.hub import model_folder

def reward_model():
    from filterloop.runtime.reward_models import find_score_model
    return find_score_model("ann/tiny", "reward.model")

time.sleep = (pauses := []).append
source = "hf://datasets/ann/sums/train.csv"
fetch = {
    "model": lambda: model_folder("ann/tiny", None, trust_remote_code=False) / "model.safetensors",
    "data": lambda: find_files([source], Path("downloads"))[source][0],
    "reward model": reward_model,
}
try:
    result = {"content": fetch[sys.argv[1]]().read_text()}
except FilterloopError as error:
    result = {"error": type(error).__name__, "message": str(error)}
print(json.dumps(result | {"pauses": pauses}))
"""
CONTENT = {"model": "weights", "data": "prompt\nWhen?"}


@pytest.fixture
def hub(tmp_path):
    """`faults` has, for each kind of request, the statuses that come before a proper answer."""
    state = SimpleNamespace(faults={}, headers={})

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path = self.path.partition("?")[0]
            if "/resolve/" in path:
                kind, content = self.command, FILES[path.partition("/resolve/")[2].partition("/")[2]]
            elif "/tree/" in path:
                tree = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": name} for name in FILES]
                kind, content = "tree", json.dumps(tree).encode()
            elif "/ann/" not in path:
                self.send_error(404)
                return
            else:
                info = {"id": "ann/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
                kind, content = "info", json.dumps(info).encode()
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
            if (status := (state.faults.get(kind) or [200]).pop(0)) is HANG_UP:
                return
            if status != 200:
                content, headers = b"", state.headers
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(content))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_GET = do_HEAD = answer

        def log_message(self, *arguments):
            pass

    def fetch(what, **variables):
        address = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        shell = Shell(tmp_path, address | {"HF_HOME": str(tmp_path / "hf")} | variables).behind_a_watched_proxy()
        result = shell("-P", "-c", FETCH, what, program="python").json
        assert not shell.proxied_requests
        return result

    state.fetch = fetch
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


def test_of_a_models_subfolders_only_the_chat_templates_are_fetched(hub, tmp_path):
    hub.fetch("model")
    assert [file.read_text() for file in tmp_path.glob("hf/hub/*/snapshots/*/*/*")] == ["tools"]


@pytest.mark.parametrize("what", CONTENT)
def test_a_passing_fault_of_any_request_is_waited_out(hub, what):
    hub.faults = {"info": [429, HANG_UP, 502], "HEAD": [503, 503], "GET": [500, HANG_UP]}
    hub.faults |= {"tree": [504]} if what == "model" else {}
    assert hub.fetch(what)["content"] == CONTENT[what]
    assert not any(hub.faults.values())


@pytest.mark.parametrize(
    ("headers", "pause"),
    [({}, 1), ({"Retry-After": "40"}, 40), ({"RateLimit": '"api";r=0;t=70'}, 71), ({"Retry-After": "9999"}, 300)],
)
def test_the_pause_is_as_long_as_the_hub_asks(hub, headers, pause):
    hub.faults, hub.headers = {"info": [429]}, headers
    assert hub.fetch("data") == {"content": CONTENT["data"], "pauses": [pause]}


@pytest.mark.parametrize(("what", "status"), [("model", 429), ("data", 500), ("reward model", 503)])
def test_a_hub_that_stays_busy_is_not_called_a_wrong_name(hub, what, status):
    hub.faults = {"info": [status] * 6}
    result = hub.fetch(what)
    assert (result["error"], result["pauses"]) == ("RetryableError", [1, 2, 4, 8, 16])
    assert f"is busy or cannot be reached (status {status})" in result["message"]
    assert "Check the" not in result["message"]


def test_a_hub_that_takes_no_connection_is_not_called_a_wrong_name(hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = hub.fetch("model", HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert result["error"] == "RetryableError"
    assert "Connection refused" in result["message"]


@pytest.mark.parametrize(
    ("what", "status", "advice"),
    [("model", 404, "Check the name"), ("reward model", 401, "needs HF_TOKEN"), ("data", 404, "Check the address")],
)
def test_a_wrong_name_or_token_fails_at_once(hub, what, status, advice):
    hub.faults = {"info": [status]}
    result = hub.fetch(what)
    assert (result["error"], result["pauses"]) == ("BadInput", [])
    assert str(status) in result["message"]
    assert advice in result["message"]


def test_a_model_in_the_cache_waits_for_no_hub_and_offline_mode_is_no_fault(hub):
    offline = hub.fetch("model", HF_HUB_OFFLINE="1")
    assert (offline["error"], offline["pauses"]) == ("BadInput", [])
    hub.fetch("model")
    hub.faults = {"info": [503] * 6}
    assert hub.fetch("model") == {"content": CONTENT["model"], "pauses": []}
