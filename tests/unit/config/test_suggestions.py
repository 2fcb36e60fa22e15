import re

import pytest

from common import config_with
from filterloop.config.fields import FIELDS
from filterloop.config.suggestions import _OTHER_NAMES, suggest
from filterloop.errors import BadInput
from filterloop.migration.systems import SYSTEMS


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("train.lr=1e-5", "Did you mean 'learning_rate'?"),
        ("train.LR=1e-5", "Did you mean 'learning_rate'?"),
        ("lr=1e-5", "Did you mean 'train.learning_rate'?"),
        ("align.sft.lr=1e-5", "Did you mean 'learning_rate'?"),
        ("train.ppo.lr=1e-5", "Did you mean 'critic_learning_rate'?"),
        ("train.beta=0.04", "Did you mean 'train.loss.kl_weight'?"),
        ("train.batch_size=64", "Did you mean 'prompts_per_step'?"),
        ("train.lora.r=8", "Did you mean 'rank'?"),
        ("train.temp=0.7", "Did you mean 'temperature'?"),
        ("data.val=rows.csv", "Did you mean 'validation'?"),
        ("train.max_completion_length=99", "Did you mean 'max_completion_tokens'?"),
        ("max_new_tokens=99", "Did you mean 'prompt.max_completion_tokens'?"),
        ("actor_rollout_ref.rollout.n=5", "actor_rollout_ref.rollout.n is 'train.group_size'. `filterloop init --from"),
    ],
)
def test_another_name_for_a_setting_leads_to_ours(override, advice):
    with pytest.raises(BadInput, match=re.escape(advice)):
        config_with(override)


def test_every_suggestion_is_a_setting():
    assert _OTHER_NAMES.keys() <= FIELDS.keys()


@pytest.mark.parametrize("system", ["trl", "verl"])
def test_a_flag_that_init_converts_to_one_setting_suggests_it(system):
    pairs = {
        flag.removesuffix(".*"): setting[1]
        for row in SYSTEMS[system].rows
        if row.verdict == "mapped" and (setting := re.fullmatch(r"`([\w.]+)`(, (if above 0|for .*))?", row.text))
        for flag in row.flags
        if len(row.flags) == 1
    }
    assert len(pairs) > 15
    advice = {
        flag: suggest([flag if flag.endswith((".n", ".path", ".name")) else flag.split(".")[-1]], 1) for flag in pairs
    }
    assert {flag: advice[flag] for flag, setting in pairs.items() if repr(setting) not in advice[flag]} == {}
