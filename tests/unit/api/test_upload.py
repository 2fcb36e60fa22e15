"""`export --push-to-hub`, against a stand-in for the Hub on loopback."""

import base64
import getpass
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

from common import USER_CODE, config_with
from filterloop.api.export.card import model_card
from filterloop.api.export.upload import shareable_files
from filterloop.errors import BadInput
from filterloop.records.summary import Best, Rescoring, RoundSummary, RunSummary
from filterloop.store.home import Home
from shell import Shell
from stored_runs import record_run, write_model

TOKEN = "hf_" + "standIn0" * 4
ROUND = {"pool": 1, "kept": 1, "dropped": {}, "validation_sets": {}, "validation_sources": {}, "accepted": True}


def answer(hub, method, path, body):
    """Return the status and the JSON of a reply, for a Hub that has at most the repository ann/tuned."""
    if path.startswith("/blobs/"):
        hub.blobs[path.removeprefix("/blobs/")] = body
        return 200, {}
    if method == "GET":
        info = {"id": "ann/tuned", "private": hub.private, "siblings": [{"rfilename": name} for name in hub.files]}
        return (404, {}) if hub.private is None or path != "/api/models/ann/tuned" else (200, info)
    if path.endswith("/commit/main"):
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "deletedFile":
                del hub.files[line["value"]["path"]]
            elif file := line["key"] != "header" and line["value"]:
                hub.files[file["path"]] = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
        return 200, {"commitUrl": f"{hub.url}/ann/tuned/commit/{'c' * 40}", "commitOid": "c" * 40}
    asked = json.loads(body)
    if path == "/api/repos/create":
        exists = hub.private is not None
        hub.private = hub.private if exists else asked.get("private") or asked.get("visibility") == "private"
        return 409 if exists else 200, {"url": f"{hub.url}/ann/tuned"}
    if path.endswith("/preupload/main"):
        modes = {one["path"]: "lfs" if one["path"].endswith(".safetensors") else "regular" for one in asked["files"]}
        return 200, {"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in modes]}
    if path.endswith("/objects/batch"):
        blobs = [one | {"actions": {"upload": {"href": f"{hub.url}/blobs/{one['oid']}"}}} for one in asked["objects"]]
        return 200, {"objects": blobs}
    return 200 if path == "/api/validate-yaml" else 404, {}


@pytest.fixture
def hub(tmp_path):
    """`private` is None while there is no repository. `refuses` is the end of a path that gets the status 403."""
    state = SimpleNamespace(private=None, files={}, blobs={}, refuses="nothing", home=Home(tmp_path / ".filterloop"))

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.path.partition("?")[0]
            is_allowed = path.startswith("/blobs/") or self.headers["Authorization"] == f"Bearer {TOKEN}"
            refusal = 403, {"error": "You may only read"}
            status, content = (
                answer(state, self.command, path, body) if is_allowed and not path.endswith(state.refuses) else refusal
            )
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            if status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        do_GET = do_POST = do_PUT = reply

        def log_message(self, *arguments):
            pass

    def push(*options, status=0, token=TOKEN):
        variables = {"HF_ENDPOINT": state.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": token}
        shell = Shell(tmp_path, variables | {"HF_HOME": str(tmp_path / "hf")}).behind_a_watched_proxy()
        done = shell(
            "export", "--only=model", "--out=out", "--json", "--push-to-hub=ann/tuned", *options, status=status
        )
        assert not shell.proxied_requests
        assert TOKEN not in done.stdout + done.stderr
        return done.stderr if status else done.json["model"]

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.url, state.push = f"http://127.0.0.1:{server.server_port}", push
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


def record_best(hub, best, *overrides, **fields):
    record_run(hub.home, "run", *overrides, best=Best(round=0, validation=0.5, path=str(best)), **fields)


@pytest.mark.lengthy
def test_an_upload_is_private_loads_and_tells_nothing_of_this_machine(hub, tiny_model, tmp_path):
    model = Path(shutil.copytree(tiny_model, tmp_path / "mine"))
    (model / "notes.txt").write_text("My own notes.")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"name_or_path": str(model)}))
    own = f"model={model}", f"data.train={tmp_path}/rows.csv", f"reward={USER_CODE}/rewards.py:varied"
    record_best(hub, model, *own, "prompt.system=Confidential words.", starting_model=[str(model)], baseline=0.25)

    exported = hub.push()
    assert (hub.private, exported["url"]) == (True, f"{hub.url}/ann/tuned")
    assert hub.files.keys() == {file.name for file in tiny_model.iterdir()} | {"README.md"}
    assert "notes.txt" in exported["notes"][-1]
    (copy := tmp_path / "downloaded").mkdir()
    for name, content in hub.files.items():
        (copy / name).write_bytes(content)
        assert [text for text in (tmp_path, USER_CODE, TOKEN, "Confidential") if str(text).encode() in content] == []
    card = ModelCard.load(copy / "README.md")
    assert "| validation, start | 0.250 |" in card.text
    assert not re.search(rf"\b({re.escape(getpass.getuser())}|mine|rows|varied)\b", str(card))
    tokens = AutoTokenizer.from_pretrained(copy)("When?", return_tensors="pt").input_ids
    assert torch.equal(*(AutoModelForCausalLM.from_pretrained(one)(tokens).logits for one in (copy, tiny_model)))


@pytest.mark.lengthy
def test_a_public_repository_needs_the_option_and_loses_only_its_earlier_weights(hub, tiny_model, tmp_path):
    record_best(hub, tiny_model)
    hub.private, hub.files = False, dict.fromkeys(["adapter_config.json", "adapter_model.safetensors", "plot.png"], b"")
    assert "is there already, and public" in hub.push(status=2)
    assert (len(hub.files), (tmp_path / "out").exists()) == (3, False)
    assert "which is public" in hub.push("--public")["notes"][-1]
    assert hub.files.keys() == {file.name for file in tiny_model.iterdir()} | {"README.md", "plot.png"}


@pytest.mark.lengthy
def test_after_a_refusal_the_same_command_works(hub, tiny_model):
    record_best(hub, tiny_model)
    assert "Set HF_TOKEN" in hub.push(status=2, token="")
    hub.refuses = "/repos/create"
    assert "has refused ann/tuned (You may only read)" in hub.push("--public", status=2)
    hub.refuses = "nothing"
    hub.push("--public")
    assert hub.private is False


@pytest.mark.lengthy
def test_an_adapter_goes_up_only_if_its_base_is_on_the_hub(hub, tmp_path):
    record_best(hub, write_model(tmp_path / "adapter", base=write_model(tmp_path / "base")))
    assert "Add --merge" in hub.push(status=2)
    base = write_model(tmp_path / "models--ann--small/snapshots" / ("c" * 40))
    record_best(hub, write_model(tmp_path / "adapter", base=base), starting_model=[str(base)])
    hub.push()
    assert json.loads(hub.files["adapter_config.json"])["base_model_name_or_path"] == "ann/small"
    metadata = ModelCard(hub.files["README.md"].decode()).data
    assert (metadata.base_model, metadata.library_name) == ("ann/small", "peft")


@pytest.mark.parametrize(
    ("name", "text", "found"),
    [
        ("chat_template.jinja", "Use the key open-sesame-42.", "a secret"),
        ("config.json", json.dumps({"note": TOKEN}), "a secret"),
        ("config.json", json.dumps({"trained_on": ["/home/ann/rows.csv"]}), "a path"),
        ("modeling.py", "load('/scratch/project/extra')", "a path"),
        ("model.safetensors", "\x0a\0\0\0\0\0\0\0/Users/ann", "a path"),
    ],
)
def test_a_file_with_a_secret_or_a_local_path_stops_the_upload(tmp_path, monkeypatch, name, text, found):
    monkeypatch.setenv("JUDGE_API_KEY", "open-sesame-42")
    (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match=f"{name} holds {found}"):
        shareable_files(tmp_path, [Path("/scratch/project")], with_code=True)


def test_a_card_has_only_the_scores_that_compare_with_each_other(tiny_model):
    rounds = [RoundSummary(round=number, validation=0.1 * (number + 1), path="", **ROUND) for number in range(3)]
    rescored = [Rescoring(before_round=2, round=1, validation=0.7)]
    best = Best(round=1, validation=0.7, path="")
    summary = RunSummary(run="1", config="", started="", baseline=0.05, rounds=rounds, rescorings=rescored, best=best)
    config = config_with("data.train=[hf://datasets/ann/sums#train, own.csv]")
    card = ModelCard(model_card("ann/tuned", summary, config, tiny_model, is_adapter=False))
    assert re.findall(r"validation, (.*) \| (.*) \|", card.text) == [("round 1", "0.700"), ("round 2", "0.300")]
    assert card.data.datasets == ["ann/sums"]
