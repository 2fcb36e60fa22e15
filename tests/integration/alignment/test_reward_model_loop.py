"""Whole loops against a reward model."""

import json
import shutil
from types import SimpleNamespace

import pytest

from built_models.reward_models import build_reward_model, conversation, stock_scores
from common import infer, rows_of, timeline_samples, write_jsonl
from file_server import COMMIT
from filterloop.records.calibration import Calibration
from prepared_files import hh_rows

pytestmark = [pytest.mark.slow, pytest.mark.loop]


def rollouts_in(folder):
    tables = [rows_of(file) for file in sorted(folder.rglob("*.parquet"))]
    return [row for rows in tables for row in rows if "finish_reason" in row]


def test_grpo_on_prepared_prompts_and_what_enters_its_keys(warm_shell, tmp_path):
    shell, judge = warm_shell, build_reward_model(tmp_path / "judge")
    (calibration := Calibration(center=0.5, scale=2)).write_beside(judge)
    shell("prepare", write_jsonl(tmp_path / "hh.jsonl", hh_rows(16)), "--out", tmp_path, "--only", "rl")
    config = tmp_path / "loop.yaml"
    text = "extends: smoke\nreward: {model: judge}\nfilter: {policy: band}\n"
    config.write_text(text + "data: {train: rl/train.parquet, validation: 4, test: null}\n")
    assert "has center 0.5 and scale 2" in shell("check", config, "--trial").stdout
    first = shell.run(config)
    assert len(first.json["rounds"]) == 2
    prompts = {
        row["id"]: json.loads(row["prompt"])
        for file in first.folder(None, "intake").glob("[tv]*.parquet")
        for row in rows_of(file)
    }
    for stage in [(0, "train"), (1, "train"), (1, "infer")]:
        rows = rollouts_in(first.folder(*stage))
        turns = ([*prompts[row["sample_id"]], {"role": "assistant", "content": row["text"].lstrip()}] for row in rows)
        assert rows
        assert [row["reward"] for row in rows] == pytest.approx(stock_scores(judge, turns), abs=1e-4)
        assert [row["score"] for row in rows] == pytest.approx([calibration.score(row["reward"]) for row in rows])

    def computed(folder):
        plan = shell("run", config, "--set", f"reward={{model: {folder}}}", "--dry-run", "--json").json
        return [stage["name"] for stage in plan["stages"] if stage["state"] != "cached"]

    moved = shutil.copytree(judge, tmp_path / "moved")
    assert not computed(moved)
    Calibration(center=0.6, scale=2).write_beside(moved)
    assert "train" in computed(moved)
    calibration.write_beside(other := build_reward_model(tmp_path / "other", num_hidden_layers=1))
    assert "train" in computed(other)


def test_a_model_on_the_hub_is_noted_by_its_commit(warm_shell, server, tmp_path):
    files = list(build_reward_model(tmp_path / "judge").iterdir())
    for file in files:
        server.pages[f"/ann/judge/resolve/{COMMIT}/{file.name}"] = SimpleNamespace(encode=file.read_bytes)
    listing = {"id": "ann/judge", "sha": COMMIT, "siblings": [{"rfilename": file.name} for file in files]}
    tree = [{"type": "file", "path": file.name, "size": file.stat().st_size, "oid": COMMIT} for file in files]
    for revision in ("main", COMMIT):
        server.pages[f"/api/models/ann/judge/revision/{revision}"] = json.dumps(listing)
        server.pages[f"/api/models/ann/judge/tree/{revision}"] = json.dumps(tree)
    shell = warm_shell.with_variables(HF_ENDPOINT=server.url, HF_HOME=str(tmp_path / "hf"), HF_HUB_OFFLINE="0")
    done = shell("score", "smoke", "--set", "reward={model: ann/judge}", "--json")
    assert "has no calibration" in done.stderr
    assert f"model: ann/judge@{COMMIT}" in (shell.home / "runs" / done.json["run"] / "config.yaml").read_text()


@pytest.mark.vllm
def test_it_shares_a_worker_with_vllm(tiny_model, vllm, tmp_path):
    judge = build_reward_model(tmp_path / "judge")
    options = {"python": vllm.python, "runtime": {"engine": "vllm"}}
    rows = infer(tmp_path, tiny_model, vllm.launcher, f"reward={{model: {judge}}}", **options)
    samples = {sample.id: sample for sample in timeline_samples(8)}
    expected = stock_scores(judge, [conversation(samples[row["sample_id"]], row["text"].lstrip()) for row in rows])
    assert len(rows) == 8
    assert [row["reward"] for row in rows] == pytest.approx(expected, abs=1e-4)
