"""What is exported, registered or evaluated is what the run made."""

import hashlib
import os
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest
from mlflow.artifacts import download_artifacts

from common import config_with, timeline_samples
from filterloop.config.operation import StoreConfig
from filterloop.curriculum.selection import Standing
from filterloop.data.generated import generated_version
from filterloop.errors import BadInput
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.samples import write_pool
from filterloop.records.stored import write_table
from filterloop.records.summary import Best
from filterloop.runtime.reporting import register_best
from filterloop.runtime.state import LoopState, Pool, SavedState
from filterloop.store.cache import Key, StageCache
from filterloop.store.digests import Digests
from filterloop.store.home import Home
from filterloop.store.manifest import find_damage
from filterloop.store.runs import best_model_of
from filterloop.store.tracking.mlflow import Tracking
from stored_runs import command, finished, publishing, record_run, write_model

LARGE = b"w" * (9 << 20)
STEP = "checkpoints/step-000001"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path / "home"))
    return Home.locate()


def rot(file):
    """Zeroes some bytes so that a remembered digest still counts: the new link accounts for the inode's time."""
    status = file.stat()
    with file.open("r+b") as opened:
        opened.write(bytes(4))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.link(file, "rotten")


def run_with_best(home, best, stage, **fields):
    return record_run(home, "1", best=Best(round=0, validation=1, path=str(best)), stages=[finished(stage)], **fields)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (rot, "model.safetensors has changed"),
        (lambda file: os.truncate(file, 9), "model.safetensors has changed"),
        (lambda file: file.with_name("config.json").unlink(), "config.json is missing"),
        (lambda file: file.with_name("added_tokens.json").touch(), "added_tokens.json has been added"),
    ],
)
def test_a_damaged_best_model_is_neither_exported_nor_evaluated(home, damage, cause):
    with publishing(home, "train") as stage:
        write_model(stage / STEP, LARGE)
    run = run_with_best(home, stage / STEP, stage)
    command("export", "--only", "model", "--out", "whole")
    damage(stage / STEP / "model.safetensors")
    assert cause in command("export", "--only", "model", status=2)
    assert not Path("export-1").exists()
    with pytest.raises(BadInput, match=cause):
        best_model_of(run.files)
    if damage is rot:
        assert cause in find_damage(stage, Digests(home)), "a resume must see it too"


@pytest.mark.parametrize("options", [["--merge"], []])
def test_an_adapter_is_not_exported_onto_a_base_that_has_changed(home, tmp_path, options):
    base = write_model(tmp_path / "base", LARGE)
    with publishing(home, "train", tokenizer=Digests(home).model(base)) as stage:
        write_model(stage / STEP, base=base)
    run_with_best(home, stage / STEP, stage, starting_model=[str(base)])
    command("export", "--only", "model", "--out", "whole")
    rot(base / "model.safetensors")
    assert f"The files in {base} have changed" in command("export", "--only", "model", *options, status=2)


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_starting_model_that_has_changed_is_not_exported_as_the_best(home, tmp_path, is_adapter):
    base = write_model(tmp_path / "base")
    start = Checkpoint(model=base, adapter=write_model(tmp_path / "lora", base=base) if is_adapter else None)
    with publishing(
        home, "baseline", tokenizer=Digests(home).model(base), weights=Digests(home).weights(start)
    ) as stage:
        pass
    run_with_best(home, start.folder, stage, starting_model=list(map(str, dict.fromkeys([base, start.folder]))))
    command("export", "--only", "model", "--out", "whole")
    rot(next(start.folder.glob("*.safetensors")))
    assert "changed since run 1" in command("export", "--only", "model", status=2)


def test_a_base_in_the_hubs_cache_may_gain_files_but_not_change(home, tmp_path):
    base = write_model(tmp_path / "models--ann--small/snapshots" / ("c" * 40))
    blob = (base / "model.safetensors").rename(tmp_path / hashlib.sha256(b"weights").hexdigest())
    (base / "model.safetensors").symlink_to(blob)
    with publishing(home, "train", tokenizer=Digests(home).model(base)) as stage:
        write_model(stage / STEP, base=base)
    run_with_best(home, stage / STEP, stage)
    (base / "modeling.py").touch()
    command("export", "--only", "model", "--out", "whole")
    rot(blob)
    assert "have changed" in command("export", "--only", "model", status=2)


def test_a_pool_is_exported_only_if_it_is_whole_and_overwrites_nothing(home):
    source, ids = "generated:timeline:32", [sample.id for sample in timeline_samples(32)]
    with publishing(home, "intake", data={"train": [[source, generated_version(source)]]}) as stage:
        write_pool(stage / "pool.parquet", ids[:3])
        write_table(stage / "origins.parquet", pa.table({"id": ids, "file": [0] * 32, "row": range(1, 33)}))
    start, pool = Checkpoint(model=stage), Pool(stage / "pool.parquet", 3, {})
    run = record_run(home, "1", stages=[finished(stage)])
    SavedState(state=LoopState(start, pool, Standing(), start), yardstick="").write(run.files.state_before(0))
    assert command("export", "--only", "pool") == command("export", "--only", "pool")
    (theirs := Path("export-1/pool-0.jsonl")).write_text("mine")
    assert "is there already" in command("export", "--only", "pool", status=2)
    assert (list(theirs.parent.iterdir()), theirs.read_text()) == ([theirs], "mine")
    write_pool(stage / "pool.parquet", ids[3:6])
    assert "pool.parquet has changed" in command("export", "--only", "pool", "--out", "other", status=2)


@pytest.mark.lengthy
def test_only_whole_weights_are_registered(home, tmp_path):
    def train(seed):
        def build(workspace):
            write_model(workspace.output / STEP, seed + LARGE)

        return cache.compute(Key("train", 1, {"seed": seed.decode()}), "train", tracking.start("loop", {}, {}), build)

    def registered(stage):
        best = Checkpoint(model=stage.folder / STEP)
        record = record_run(
            home, "1", stages=[finished(stage.folder).model_copy(update={"mlflow_run": stage.mlflow_run})]
        )
        parts = {"home": home, "record": record, "tracking": tracking, "digests": Digests(home)}
        run = SimpleNamespace(
            config=config_with("register_as=spans"), display=SimpleNamespace(say=said.append), **parts
        )
        register_best(run, LoopState(best, None, Standing(), best, 0))
        return record.summary.registered

    tracking, said = Tracking(home), []
    cache = StageCache(home, StoreConfig(), tracking, Digests(home), said.append)
    damaged, whole = train(b"1"), train(b"2")
    rot(damaged.folder / STEP / "model.safetensors")
    assert registered(damaged) is None
    assert "model.safetensors has changed" in said[0]

    artifact = tracking.local_artifacts(whole.mlflow_run) / STEP / "model.safetensors"
    artifact.unlink()
    artifact.write_bytes(b"a copy that was cut short")
    assert registered(whole) == "models:/spans/1"
    source = tracking.client.get_model_version("spans", 1).source
    fetched = download_artifacts(source, dst_path=str(tmp_path / "fetched"), tracking_uri=home.tracking_uri)
    assert Path(fetched, "model.safetensors").read_bytes() == b"2" + LARGE
