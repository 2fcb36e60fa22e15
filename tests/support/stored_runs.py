"""Records of runs and their stages, with made-up weights."""

import json
from contextlib import contextmanager
from pathlib import Path

from click.testing import CliRunner

from common import config_with
from filterloop.cli.main import main
from filterloop.config.loading import load_config, save_config
from filterloop.records.summary import RunSummary, StageSummary
from filterloop.store.digests import Digests
from filterloop.store.manifest import write_manifest
from filterloop.store.runs import RunRecord


def command(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result.stdout if "--json" in arguments and not status else result.output


def write_model(folder, weights=b"weights", base=None):
    """With a base it is an adapter."""
    folder.mkdir(parents=True, exist_ok=True)
    prefix = "adapter_" if base else ""
    (folder / f"{prefix}model.safetensors").write_bytes(weights)
    (folder / f"{prefix}config.json").write_text(json.dumps({"base_model_name_or_path": str(base)} if base else {}))
    return folder


@contextmanager
def publishing(home, name, number=0, **inputs):
    folder = home.subfolder(f"stages/{name}-{number:016x}-{number:08x}")
    (folder / "key.json").write_text(json.dumps({"format_version": 1, "stage": name, "version": 1, "inputs": inputs}))
    yield folder
    write_manifest(folder, Digests(home))


def finished(folder, number=None):
    name = Path(folder).name.partition("-")[0]
    return StageSummary(round=number, name=name, state="computed", path=str(folder), seconds=600)


def config_of_defaults(folder, *overrides):
    """Write mine.yaml, which sets nothing that has a dependent default, and load it."""
    data = "{train: 'generated:timeline:7000', test: 'generated:timeline:64'}"
    (file := folder / "mine.yaml").write_text(f"model: generated:tiny\nreward: iou\ndata: {data}\n")
    return str(file), load_config(str(file), overrides)


def record_run(home, name, *overrides, **fields):
    run = RunRecord(home, RunSummary(run=name, config="smoke", started=name, **{"state": "completed"} | fields))
    with run.alive():
        save_config(config_with(*overrides), run.files.config)
    return run
