"""Images and video through real vLLM. It fails a request whose token ids are not the trainer's."""

import pytest

from common import USER_CODE, run_worker
from filterloop.launch.protocol import Resources
from filterloop.records.checkpoints import Checkpoint, TrainFolder
from media_files import Intake, blotches, write_video
from vllm_rollouts import MOVING, greedy_rollouts

pytestmark = pytest.mark.vllm

VARIED = f"reward={USER_CODE}/rewards.py:varied"
VLLM = {"engine": "vllm"}


def families(*quick):
    names = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm")
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("family", families("qwen2_5_vl"))
def test_log_probabilities_agree_before_and_after_an_update(mixed_media, tmp_path, vllm, family):
    job = mixed_media(family).train_job(tmp_path, VARIED, MOVING, runtime=VLLM)
    first, second = run_worker(job, tmp_path, Resources(vllm.python), vllm.launcher)
    # The second step shows the same pictures to another tower, so stale embeddings would open a gap too.
    assert second["kl"] > 0.05
    assert max(first["engine_gap"], second["engine_gap"]) < 1e-4


@pytest.mark.parametrize("family", [pytest.param("qwen2_5_vl", marks=pytest.mark.slow), "qwen3_vl"])
def test_the_same_frames_at_two_rates_have_the_trainers_times(vision_model, tmp_path, vllm, family):
    files = [write_video(tmp_path / f"{rate}.mkv", blotches(0, 8), rate, codec="ffv1") for rate in (1, 2)]
    taken = Intake(tmp_path, vision_model(family), [{"video": f.name, "prompt": "?", "answer": [1, 2]} for f in files])
    job = taken.train_job(tmp_path, VARIED, MOVING, runtime=VLLM)
    steps = run_worker(job, tmp_path, Resources(vllm.python), vllm.launcher)
    assert max(step["engine_gap"] for step in steps) < 1e-4


@pytest.mark.slow
def test_bfloat16_does_not_round_a_videos_times(vision_model, tmp_path, vllm):
    """Two frames stand for 199.6 s, which bfloat16 holds as 200. That would move every later token."""
    write_video(tmp_path / "long.mkv", blotches(0, 1996, 28, 28), rate=5, codec="ffv1")
    row = {"video": "long.mkv", "prompt": "?", "answer": [1, 2]}
    taken = Intake(tmp_path, vision_model("qwen2_5_vl"), [row], "media.max_frames=4")
    job = taken.train_job(tmp_path, VARIED, MOVING, "train.steps=1", runtime=VLLM | {"dtype": "bfloat16"})
    [step] = run_worker(job, tmp_path, Resources(vllm.python), vllm.launcher)
    print(step)
    assert step["engine_gap"] < 0.02


@pytest.mark.parametrize("lora", ["null", "{rank: 4}"], ids=["whole", "lora"])
@pytest.mark.parametrize("family", families())
def test_a_trained_checkpoint_answers_alike_in_both_engines(mixed_media, tmp_path, launcher, vllm, family, lora):
    taken = mixed_media(family)
    job = taken.train_job(tmp_path, VARIED, MOVING, f"train.lora={lora}")
    run_worker(job, tmp_path, launcher=launcher)
    weights = TrainFolder(job.output).weights(2)
    trained = Checkpoint(model=weights) if lora == "null" else Checkpoint(model=taken.model, adapter=weights)
    ours = greedy_rollouts(taken, tmp_path / "ours", launcher, checkpoint=trained)
    theirs = greedy_rollouts(taken, tmp_path / "vllm", vllm.launcher, vllm.python, checkpoint=trained, runtime=VLLM)
    assert greedy_rollouts(taken, tmp_path / "untrained", launcher) != ours == theirs
