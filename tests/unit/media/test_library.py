"""Decoding media before they are needed."""

import threading

import pytest

from common import USER_CODE
from filterloop.data.prompts.codec import PromptCodec
from filterloop.errors import StageFailed
from filterloop.media.library import MediaLibrary, ReadAhead
from filterloop.models.towers import expect_samples
from filterloop.records.chunks import ChunkQueue
from filterloop.records.events import EventLog
from filterloop.records.media import Medium, View
from filterloop.records.rollouts import plan_groups
from filterloop.rewards.grader import Grader
from filterloop.rollouts.shard import claims_read_ahead
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.stepper import StepRunner
from filterloop.training.trainer import Trainer
from media_files import Intake, blotches, png

PATIENCE_SECONDS = 30


class Decodings:
    """Where each medium was decoded."""

    def __init__(self):
        self.ahead, self.in_place = [], []
        self._changed = threading.Condition()

    def note(self, medium, view=None):
        with self._changed:
            is_in_place = threading.current_thread() is threading.main_thread()
            (self.in_place if is_in_place else self.ahead).append(medium.location)
            self._changed.notify_all()
        return medium.location

    def wait_for(self, *names):
        with self._changed:
            assert self._changed.wait_for(lambda: set(names) <= set(self.ahead), PATIENCE_SECONDS), self.ahead


@pytest.fixture
def decodings(monkeypatch):
    seen, decode = Decodings(), MediaLibrary._decode
    monkeypatch.setattr(MediaLibrary, "_decode", lambda self, *wanted: seen.note(*wanted) and decode(self, *wanted))
    return seen


@pytest.fixture(scope="module")
def pictures(tmp_path_factory, vision_model):
    """Six samples, which show 0.png to 5.png."""
    folder = tmp_path_factory.mktemp("pictures")
    for number in range(6):
        (folder / f"{number}.png").write_bytes(png(blotches(number)[0]))
    rows = [{"image": f"{number}.png", "prompt": "When?", "answer": [1, 2]} for number in range(6)]
    return Intake(folder, vision_model("qwen2_vl"), rows)


def wanted(name, side=10):
    return Medium("image", name), View(side, side)


def settle(ahead):
    """Afterwards, all that was started has been decoded."""
    ahead._threads.shutdown()


def test_only_what_fits_is_decoded_ahead_and_taking_makes_room():
    seen = Decodings()
    ahead = ReadAhead(seen.note, most_pixels=250)
    ahead.expect({"now": [wanted("huge", 20), wanted("a"), wanted("b")], "next": map(wanted, "cde")})
    seen.wait_for("a", "b")
    assert [ahead.take(*one) for one in (wanted("huge", 20), wanted("b"), wanted("e"))] == ["huge", "b", "e"]
    settle(ahead)
    assert (sorted(seen.ahead), seen.in_place) == (["a", "b", "c"], ["huge", "e"])


def test_what_is_no_longer_expected_makes_room_and_what_was_taken_is_not_decoded_again():
    seen = Decodings()
    ahead = ReadAhead(seen.note, most_pixels=200)
    ahead.expect({"kept": [wanted("a")], "dropped": [wanted("b")]})
    seen.wait_for("a", "b")
    ahead.take(*wanted("a"))
    ahead.expect({"kept": [wanted("a")], "new": map(wanted, "cde")})
    settle(ahead)
    assert (sorted(seen.ahead), seen.in_place) == (["a", "b", "c", "d"], [])


def test_a_lost_file_fails_whoever_asks_for_it_and_nobody_before(vision_model, tmp_path, decodings):
    for name in "ab":
        (tmp_path / f"{name}.png").write_bytes(png(blotches(ord(name))[0]))
    rows = [{"image": f"{name}.png", "prompt": "When?", "answer": [1, 2]} for name in "ab"]
    taken = Intake(tmp_path, vision_model("qwen2_vl"), rows)
    (tmp_path / "b.png").unlink()
    expect_samples(taken.codec.vision, None, {"both": taken.samples})
    decodings.wait_for("a.png", "b.png")
    assert taken.codec.vision.tensors(taken.prompts[0].media)
    with pytest.raises(StageFailed, match=r"b\.png could be read at intake, but now it is gone"):
        taken.codec.vision.tensors(taken.prompts[1].media)


@pytest.mark.parametrize(
    ("device", "shards", "guessed"), [("cpu", 1, [1]), ("cpu", 3, [3]), ("cuda", 1, [1, 2]), ("cuda", 2, [3, 4])]
)
def test_a_shard_decodes_its_likely_next_chunks_without_claiming_them(
    pictures, tmp_path, decodings, device, shards, guessed
):
    job = pictures.job
    infer = job.config.infer.model_copy(update={"batch_size": 2 * job.config.score.rollouts})
    job = job.model_copy(
        update={
            "shards": shards,
            "runtime": job.runtime.model_copy(update={"device": device}),
            "config": job.config.model_copy(update={"infer": infer}),
        }
    )
    queue, vision = ChunkQueue(tmp_path), PromptCodec.for_job(job).vision
    queue.open()
    first, *others = queue.post(plan_groups(pictures.samples, "train", job.config.score, 2, (0,)), chunk_size=1)
    claims = claims_read_ahead(job, queue, vision, None)
    assert next(claims).name == first
    settle(vision.library.ahead)
    assert sorted(decodings.ahead) == [f"{number}.png" for number in (0, *guessed)]
    assert [claim.name for claim in queue.claims(1)] == others


def test_training_decodes_the_next_step_ahead_unless_the_frozen_tower_has_seen_it(
    pictures, tmp_path, decodings, monkeypatch
):
    settings = "train={steps: 6, prompts_per_step: 2, group_size: 2, order: pool, freeze_vision: true}"
    job = pictures.train_job(tmp_path, settings, f"reward={USER_CODE}/rewards.py:varied")
    waited, learn = [], StepRunner.learn

    def learn_once_the_next_step_is_decoded(self, batch, rate):
        waited.append({0: ["2.png", "3.png"], 1: ["4.png", "5.png"]}.get(len(waited), []))
        decodings.wait_for(*waited[-1])
        return learn(self, batch, rate)

    monkeypatch.setattr(StepRunner, "learn", learn_once_the_next_step_is_decoded)
    # A trainer would take over this process's signals.
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with Grader(job.config.reward, job.config.grading) as grader:
        Trainer(job, Ranks(job.runtime, tmp_path / "rendezvous"), grader, EventLog(tmp_path / "events")).train()
    assert len(waited) == 6
    assert sorted(decodings.ahead + decodings.in_place) == [f"{number}.png" for number in range(6)]
