"""The curriculum inside stock GRPOTrainer."""

import json
import os
import signal
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from datasets import Dataset
from PIL import Image
from trl import GRPOConfig, GRPOTrainer

from common import USER_CODE
from filterloop.api.trl import steer
from filterloop.errors import BadInput
from filterloop.launch.servers.services import Address

pytestmark = pytest.mark.lengthy
ROWS = [{"prompt": "user: When?\nassistant:", "row": n} for n in range(12)]


def run_script(model, folder, processes, kill_at=-1):
    """Return the exit statuses, and the rows that each step graded in all processes."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": Address.free().port, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [meeting | {"RANK": n, "LOCAL_RANK": n, "WORLD_SIZE": processes} for n in range(processes)]
    command = [sys.executable, USER_CODE / "steered_trl.py", model, folder, str(kill_at)]
    started = [
        subprocess.Popen(command, env=os.environ | {name: str(value) for name, value in own.items()})
        for own in (ranks if processes > 1 else [{}])
    ]
    try:
        statuses = {process.wait(300) for process in started}
    finally:
        for process in started:
            process.kill()
    graded = defaultdict(list)
    for file in sorted(folder.glob("graded-*")):
        for call in map(json.loads, file.read_text().splitlines()):
            graded[call["step"]] += call["rows"]
        file.unlink()
    return statuses, graded


def open_share(graded, steps):
    return np.mean([row % 3 == 1 for step in steps for row in graded[step]])


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_solved_and_hopeless_samples_fade_and_stay_so_after_a_kill(tiny_model, tmp_path, processes):
    statuses, before = run_script(tiny_model, tmp_path, processes, kill_at=12)
    assert (statuses, [*before]) == ({-signal.SIGKILL}, [*range(12)])
    statuses, after = run_script(tiny_model, tmp_path, processes)
    assert (statuses, [*after]) == ({0}, [*range(10, 24)])
    # On two processes, the middle group has half of its rollouts in each.
    for rows in (*before.values(), *after.values()):
        groups = np.reshape(rows, (5, 4))
        assert (groups == groups[:, :1]).all()
        assert len(set(rows)) == 5
    assert open_share(before, (0, 1)) < 0.6 < open_share(after, (10, 11))
    assert open_share(after, range(10, 24)) > 0.6
    state = json.loads((tmp_path / "checkpoint-24/trainer_state.json").read_text())
    assert state["stateful_callbacks"]["CurriculumCallback"]["curriculum"]["steps"] == 24
    untried = [logged["curriculum/untried"] for logged in state["log_history"]]
    assert untried == sorted(untried, reverse=True)
    assert untried[0] == 1 > 0.7 > untried[10]


def trainer_with(model, folder, rewards, dataset=None, **settings):
    common = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 2, "max_steps": 3}
    config = GRPOConfig(folder, **common | settings, use_cpu=True, bf16=False, report_to=[], save_strategy="no")
    dataset = Dataset.from_list(ROWS) if dataset is None else dataset
    return GRPOTrainer(str(model), rewards, config, dataset, Dataset.from_list(ROWS[:4]))


def row_parity(row, **others):
    assert "curriculum_index" not in others
    return [float(one % 2) for one in row]


async def only_some(row, **others):
    return [10.0 if one < 6 else None for one in row]


@pytest.mark.parametrize(("reward", "weight"), [(None, 0.5), ("row_parity", 0)])
@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "remove_unused_columns": True},
        {"num_iterations": 2, "max_steps": 6, "eval_strategy": "steps", "eval_steps": 1},
    ],
)
def test_each_training_group_is_observed_once_with_its_reward(
    tiny_model, tmp_path, monkeypatch, settings, reward, weight
):
    trainer = trainer_with(tiny_model, tmp_path, [row_parity, only_some], reward_weights=[1, 0.5], **settings)
    observed = []
    monkeypatch.setattr(steer(trainer, reward), "observe", lambda *step: observed.extend(zip(*step, strict=True)))
    trainer.train()
    assert len(observed) == 12 * settings.get("gradient_accumulation_steps", 1)
    assert observed == [(row, row % 2 + weight * 10 * (row < 6)) for row, _ in observed]


def test_pictures_are_not_decoded_to_find_features(tiny_model, tmp_path, monkeypatch):
    picture = Image.new("L", (2, 2))
    pictured = Dataset.from_list([row | {"diagram": picture, "frames": [picture]} for row in ROWS])
    monkeypatch.setattr(Image, "open", lambda *given: pytest.fail("a picture was decoded"))
    trainer = trainer_with(tiny_model, tmp_path, row_parity)
    trainer.train_dataset = pictured.with_transform(lambda rows: pytest.fail("a row was read"))
    assert len(steer(trainer)) == 12


def test_rewards_are_followed_where_trl_gives_no_log_metric(tiny_model, tmp_path):
    curriculum = steer(trainer := trainer_with(tiny_model, tmp_path, row_parity))
    assert len(list(trainer.train_dataset)) == 12
    assert trainer.reward_funcs[0](row=[3, 3], curriculum_index=[3, 3]) == [1, 1]
    trainer.train_dataset.observe()
    assert curriculum.why(3).groups == 1


def test_what_cannot_be_steered_is_refused(tiny_model, tmp_path):
    with pytest.raises(BadInput, match="cannot be a stream"):
        steer(trainer_with(tiny_model, tmp_path, row_parity, Dataset.from_list(ROWS).to_iterable_dataset()))
    trainer = trainer_with(tiny_model, tmp_path, row_parity)
    with pytest.raises(BadInput, match="Did you mean 'row_parity'"):
        steer(trainer, "parity")
    steer(trainer)
    with pytest.raises(BadInput, match="steered already"):
        steer(trainer)
    trainer.train_dataset = Dataset.from_list(ROWS)
    with pytest.raises(BadInput, match="replaced after"):
        trainer.train()
