"""PPO's settings, and where its critic comes from."""

import json
import shutil

import numpy as np
import pytest

from common import config_with
from filterloop.api.check.preflight import require_runnable
from filterloop.config.training import ScheduleConfig
from filterloop.curriculum.feasibility import require_feasible
from filterloop.errors import BadInput
from filterloop.kernels.curriculum.evidence import Evidence
from filterloop.kernels.curriculum.posteriors import Posteriors
from filterloop.kernels.curriculum.uncertainty import chance_of_being_trainable
from filterloop.records.checkpoints import Checkpoint, Critic
from filterloop.runtime import reward_models
from filterloop.runtime.reward_models import critic_for
from filterloop.training.schedule import learning_rate_factor
from ppo_support import save_score_model


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    return save_score_model(tiny_model, tmp_path_factory.mktemp("scorer"))


@pytest.fixture
def scorer(original, tmp_path):
    return shutil.copytree(original, tmp_path / "scorer")


def find(policy, *overrides):
    notices = []
    critic = critic_for(config_with("train.algorithm=ppo", *overrides), Checkpoint(model=policy), notices.append)
    return critic, " ".join(notices)


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def swap_two_tokens(tokenizer):
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]


def test_only_ppo_takes_one_rollout_for_each_prompt():
    assert config_with("train={algorithm: ppo, group_size: 1}").train.group_size == 1
    with pytest.raises(BadInput, match="group_size must be at least 2"):
        config_with("train.group_size=1")


def test_ppo_is_refused_beside_an_outside_trainer():
    with pytest.raises(BadInput, match=r"train\.algorithm is for filterloop's own trainer"):
        require_feasible(config_with("train={algorithm: ppo, outside: {command: 'run {model} {data} {output}'}}"))


def test_the_other_algorithms_settings_are_named_and_change_no_key_of_grpo():
    grpo = config_with("train.ppo.gamma=0.5").train
    assert (grpo.keyed(), grpo.unread_settings()) == (config_with().train.keyed(), ["train.ppo"])
    ppo = config_with("train={algorithm: ppo, ppo: {gamma: 0.5}, loss: {kl_weight: 1, clip_high: 0.3}}").train
    assert (ppo.keyed()["ppo"], ppo.unread_settings()) == ({"gamma": 0.5}, ["train.loss.kl_weight"])


def test_a_warm_up_may_be_a_share_of_the_steps():
    by_share, by_count = (
        ScheduleConfig(kind="cosine", warmup_share=0.29),
        ScheduleConfig(kind="cosine", warmup_steps=29),
    )
    assert all(learning_rate_factor(n, 100, by_share) == learning_rate_factor(n, 100, by_count) for n in range(100))
    with pytest.raises(BadInput, match="not both"):
        config_with("train.schedule={warmup_share: 0.1, warmup_steps: 2}")


def test_without_a_score_model_the_policy_gets_a_head_and_that_is_said(tiny_model):
    new = Critic(model=tiny_model, is_language_model=True)
    critic, said = find(tiny_model)
    assert critic == new
    assert "with a new head" in said
    assert find(tiny_model, "train.ppo.critic=policy") == (new, "")
    assert find(tiny_model, "train.algorithm=grpo") == (None, "")


def test_a_named_critic_may_know_more_tokens_or_keep_them_in_older_files(tiny_model, scorer):
    edit(scorer / "tokenizer.json", lambda whole: whole["added_tokens"].append({"id": 9999, "content": "<more>"}))
    assert find(tiny_model, f"train.ppo.critic={scorer}") == (Critic(model=scorer), "")
    whole = json.loads((scorer / "tokenizer.json").read_text())
    (scorer / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
    (scorer / "added_tokens.json").write_text(json.dumps({one["content"]: one["id"] for one in whole["added_tokens"]}))
    (scorer / "tokenizer.json").unlink()
    assert find(tiny_model, f"train.ppo.critic={scorer}")[0] == Critic(model=scorer)


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (lambda folder: edit(folder / "tokenizer.json", swap_two_tokens), "it has another tokenizer"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "cannot be compared"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "not valid JSON"),
        (lambda folder: edit(folder / "config.json", lambda c: c.update(model_type="qwen2_vl")), "images and video"),
        (shutil.rmtree, "there is no folder"),
    ],
)
def test_a_named_critic_that_cannot_read_the_policys_tokens_is_refused(tiny_model, scorer, harm, said):
    harm(scorer)
    with pytest.raises(BadInput, match=said):
        find(tiny_model, f"train.ppo.critic={scorer}")


def test_the_critic_starts_as_the_reward_model_unless_that_has_another_tokenizer(tiny_model, original, scorer):
    critic, said = find(tiny_model, f"reward=[{{model: {scorer}}}]")
    assert (critic, said) == (Critic(model=scorer), f"The critic starts as the reward model {scorer}.")
    assert find(tiny_model, f"reward=[iou, {{model: {scorer}, score_only: true}}]")[0].is_language_model
    edit(scorer / "tokenizer.json", swap_two_tokens)
    critic, said = find(tiny_model, f"reward=[{{model: {scorer}}}]")
    assert critic == Critic(model=tiny_model, is_language_model=True)
    assert "because it has another tokenizer. The critic starts as the policy's model with a new head" in said
    assert find(tiny_model, f"reward=[{{model: {scorer}}}, {{model: {original}}}]")[0] == Critic(model=original)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("ptx.data=absent.jsonl", r"train\.ppo\.ptx\.data: there is no file /.*absent"),
        ("ptx={data: 'generated:timeline:4', media_root: absent}", r"ptx\.media_root: there is no folder /.*absent"),
        ("ptx.data=[]", "give a file"),
        ("ptx.data=https://me:secret@example.invalid/rows.jsonl", "no login or query"),
        ("critic=./absent", r"train\.ppo\.critic: there is no folder /.*absent"),
    ],
)
def test_what_is_not_there_is_refused_before_anything_runs(setting, said):
    with pytest.raises(BadInput, match=said):
        require_runnable(config_with("train.algorithm=ppo", f"train.ppo.{setting}"))


def test_a_critic_from_the_hub_is_noted_by_its_commit(scorer, monkeypatch):
    snapshot = scorer.rename(scorer.with_name(commit := "c" * 40))
    monkeypatch.setattr(reward_models, "model_folder", lambda *name, **options: snapshot)
    for name, noted in (("ann/critic@main", f"ann/critic@{commit}"), (snapshot, str(snapshot)), ("policy", "policy")):
        config = config_with("train.algorithm=ppo", f"train.ppo.critic={name}")
        assert reward_models.with_commits(config).train.ppo.critic == noted


def test_a_named_critic_without_a_head_is_refused(tiny_model):
    with pytest.raises(BadInput, match=r"train\.ppo\.critic: .* has no score head"):
        find(tiny_model, f"train.ppo.critic={tiny_model}")


def test_lone_rollouts_are_evidence_and_wear_a_sample():
    never, sometimes, always = [0] * 12, [0, 1] * 6, [1] * 12
    rows, steps = np.repeat(np.arange(3), 12), np.tile(np.arange(12), 3)
    evidence = Evidence.of(rows, steps, np.array(never + sometimes + always, float), trained=True)
    posteriors = Posteriors([], 3, Evidence.joined(evidence), 12)
    assert posteriors.uses.tolist() == [12] * 3
    assert (chance_of_being_trainable(posteriors, 1, 0.3) > 0.5).tolist() == [False, True, False]
    assert posteriors.chance_to_differ(1).argmax() == 1
