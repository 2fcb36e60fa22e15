"""A converted config passes `check --gpus`, with small models and data in place of the real ones."""

import json
from pathlib import Path

import pytest

from common import write_jsonl
from filterloop.api.check.checking import check
from filterloop.api.converting import convert_arguments
from filterloop.launch.launchers import Launchers
from launch_commands import COMMANDS
from media_files import blotches, png, verl_row, write_parquet, write_video
from ppo_support import save_score_model

pytestmark = pytest.mark.lengthy


def write_stand_ins(model):
    Path("policy").symlink_to(model)
    save_score_model(model, Path("scorer"))
    for folder in ("geo3k", "clips"):
        Path(folder).mkdir()
    for split, truth in (("train", "3"), ("test", "4")):
        row = verl_row(f"<image>Find {split}.", truth, [png(blotches(int(truth))[0])])
        write_parquet(f"geo3k/{split}.parquet", [row])
    write_video(Path("clips/0.mp4"), blotches(0, 4), rate=2)
    clip = {"prompt": "How is it?", "video_path": "0.mp4"}
    span = {"video": "clips/0.mp4", "sentence": "It turns.", "timestamp": [0, 1], "duration": 2, "qid": "a"}
    Path("clips/pairs.json").write_text(json.dumps([clip | {"better_output": "light", "worse_output": "dark"}]))
    Path("clips/replies.json").write_text(json.dumps([clip | {"prompt": "And now?", "output": "late"}]))
    Path("spans.json").write_text(json.dumps([span]))
    write_jsonl(Path("sums.jsonl"), [{"prompt": [{"role": "user", "content": "2 + 2?"}], "solution": "4"}])


@pytest.mark.parametrize("system", COMMANDS)
def test_a_converted_config_passes_the_check(system, vision_model, launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FILTERLOOP_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(Launchers, "get", lambda self, settings: launcher)
    write_stand_ins(vision_model("qwen2_vl"))
    Path("mine.yaml").write_text(convert_arguments(system, COMMANDS[system], Path()).text)
    checked = check("mine.yaml", [], trial=False, gpus="8x80")
    assert checked.fields["data"]["train"] == 1
    assert checked.fields["memory"]
