from contextlib import closing

from common import timeline_samples, train_job
from filterloop.rollouts.reward_models import grader_for
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.stepper import StepRunner

RARELY = """
def rarely(completion_ids, **others):
    return [float(sum(tokens) % 4 == 0) for tokens in completion_ids]
"""


def test_a_pair_of_each_mixed_group_is_trained(tiny_model, tmp_path):
    (file := tmp_path / "reward.py").write_text(RARELY)
    sizes = "train={group_size: 8, trained_rollouts: 2, temperature: 1.5}"
    job = train_job(tmp_path, tiny_model, f"reward={file}:rarely", sizes, longest_prompt_tokens=200)
    with grader_for(job) as grader, closing(StepRunner(job, Ranks(job.runtime, tmp_path), grader)) as stepper:
        batch = stepper.sample(stepper.requests(timeline_samples(8), 0), 0)
        updates, _ = stepper.learner._plan(batch.groups)
    mixed = sum(len({rollout.score for rollout in group.rollouts}) > 1 for group in batch.groups)
    trained = [example.advantage > 0 for update in updates for part in update for example in part.examples]
    assert len(batch.rollouts) == 64
    assert trained.count(True) == trained.count(False) == mixed > 0
