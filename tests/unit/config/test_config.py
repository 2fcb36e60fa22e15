import pytest

from common import config_with
from filterloop.comparison.evaluation.feasibility import require_evaluable
from filterloop.config.fields import FIELDS
from filterloop.config.loading import for_round, load_config, save_config
from filterloop.curriculum.feasibility import require_feasible
from filterloop.errors import BadInput
from filterloop.recipes import RECIPES


def load_text(folder, text, *overrides):
    (folder / "config.yaml").write_text(text)
    return load_config(str(folder / "config.yaml"), overrides)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_loads_and_can_work(recipe):
    config = load_config(recipe)
    (require_evaluable if config.evaluate else require_feasible)(config)
    assert config.rounds >= 2 or recipe == "geo3k", "only verl has no rounds"


def test_the_keys_that_users_rely_on_exist():
    fixed = "model prompt rounds seed reward data.train data.validation data.test data.limit train.learning_rate"
    fixed += " infer.engine infer.shards filter.policy filter.max_samples"
    fixed += " compute.launcher compute.processes compute.strategy"
    assert set(fixed.split()) <= FIELDS.keys()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lerning_rate=1", "train.lerning_rate: no such setting. Did you mean 'learning_rate'?"),
        ("learning_rate=1", "Did you mean 'train.learning_rate'?"),
        ("train.lora.rnak=4", "Did you mean 'rank'?"),
        ("reward=[{name: iou, wieght: 2}]", "Did you mean 'weight'?"),
        ("rounds=0", "rounds: should be greater than 0, not 0"),
        ("train.learning_rate=.nan", "train.learning_rate: should be a finite number"),
        ("infer.shards=many", "infer.shards: should be 'auto'"),
        ("filter=band", "filter: should be a block of settings"),
        ("data.validation=1.5", "a share between 0 and 1"),
        ("prompt.template=Answer: {question}", "neither {prompt} nor {row.NAME}"),
        ("score.rollouts=4", "4 greedy rollouts would all be the same"),
        ("compute.launcher=hostfile", "needs compute.hostfile"),
        ("compute.train.env.HF_TOKEN=hf_abcdefghijk", "HF_TOKEN looks like a secret"),
        ("compute.env.HTTPS_PROXY=http://me:pw@proxy", "HTTPS_PROXY looks like a secret"),
        ("compute.setup=export HF_TOKEN=hf_abcdefghijk", "this holds a secret"),
        ("compute.env={NCCL_DEBUG: OFF}", "put this value in quotes"),
        ('compute.env.A="\\0"', "a NUL character"),
        ("compute.ssh=ssh -o 'x", "No closing quotation"),
        ("compute.env={A B: 1}", "cannot be the name of a variable"),
        ("compute.sbatch={-p: gpu}", "not the long name of an sbatch option"),
        ("rounds", "should look like key=value"),
        ("rounds.first=1", "Cannot set rounds.first"),
        ("per_round.1.seed=3", "seed cannot be set for one round"),
        ("per_round.1.train.stepz=3", "Did you mean 'steps'?"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(BadInput) as raised:
        config_with(override)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: smoke\nrounds: 1\nrounds: 2\n", "line 3: 'rounds' is set twice"),
        ("extends: smoke\ntrain:\n\tsteps: 1\n", "line 3"),
        ("extends: config.yaml\n", "extends itself"),
        ("extends: smoek\n", "Did you mean 'smoke'?"),
        ("", "should hold settings"),
        ("model: x\n", "reward: this setting is required"),
        ("extends: smoke\ntrain: {steps: 1, epochs: 1}\n", "not both"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(BadInput) as raised:
        load_text(tmp_path, text)
    assert message in str(raised.value)


def test_blocks_merge_and_other_values_are_replaced_whole(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: smoke\nreward: [iou, format]\ndata: {validation: {a: 1, b: 2}}\n")
    config = load_text(tmp_path, "extends: base.yaml\nreward: iou_v2\ndata: {validation: {c: 3}}\ntrain:\nfilter: {}\n")
    assert [part.name for part in config.reward] == ["iou_v2"]
    assert config.data.validation == {"c": 3}
    assert config.data.train == ["generated:timeline:32"]
    assert (config.train.group_size, config.filter.policy) == (4, "time-r1")


def test_paths_are_relative_to_the_file_that_holds_them(tmp_path, monkeypatch):
    (tmp_path / "base" / "model").mkdir(parents=True)
    (tmp_path / "base" / "mine.py").touch()
    (tmp_path / "base" / "base.yaml").write_text(
        "extends: smoke\nmodel: model\nreward: mine:grade\ndata: {train: a.jsonl, validation: {v: [b.jsonl]}}\n"
    )
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    config = load_text(tmp_path, "extends: base/base.yaml\nfilter: {policy: 'p.py:keep'}\n", "data.test=c.jsonl")
    assert config.model == f"{tmp_path}/base/model"
    assert config.reward[0].name == f"{tmp_path}/base/mine.py:grade"
    assert config.data.train == [f"{tmp_path}/base/a.jsonl"]
    assert config.data.validation == {"v": [f"{tmp_path}/base/b.jsonl"]}
    assert config.filter.policy == f"{tmp_path}/p.py:keep"
    assert config.data.test == [f"{tmp_path}/elsewhere/c.jsonl"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_configs_read_as_people_save_them(tmp_path, encoding):
    text = "extends: smoke\r\nprompt: {system: café}\r\ninfer: {vllm: {x: 1e-6, when: 2026-01-01}}\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    config = load_config(str(tmp_path / "c.yaml"))
    assert (config.prompt.system, config.infer.vllm) == ("café", {"x": 1e-6, "when": "2026-01-01"})


def test_text_given_with_set_stays_text():
    config = config_with("prompt.system=Answer: #### 12", "prompt.template={prompt} \\boxed{}", "revision=007")
    assert (config.prompt.system, config.prompt.template) == ("Answer: #### 12", "{prompt} \\boxed{}")
    assert config.revision == "007"
    assert config_with('prompt.system="a\\nb"').prompt.system == "a\nb"
    assert config_with("prompt.system=a", "prompt.system=null").prompt.system is None


def test_steps_and_epochs_replace_each_other():
    assert config_with("train.steps=3").train.steps_in_round(32) == 3
    assert config_with("train.steps=3", "train.epochs=2").train.steps_in_round(32) == 12


def test_a_round_can_have_its_own_settings(tmp_path):
    text = "extends: smoke\nper_round:\n  1:\n    train: {steps: 2}\n    filter.policy: none\n"
    config = load_text(tmp_path, text, "per_round.1.train.learning_rate=0.5")
    assert for_round(config, 0).train == config.train
    second = for_round(config, 1)
    assert (second.train.steps, second.train.epochs, second.train.learning_rate) == (2, None, 0.5)
    assert (second.filter.policy, second.data, second.reward) == ("none", config.data, config.reward)


def test_keys_hold_what_changes_results_and_leave_out_defaults():
    plain = config_with().train.keyed()
    assert (
        config_with("train.micro_batch_tokens=9", "train.passes=1", "train.checkpoint=earliest").train.keyed() == plain
    )
    assert config_with("train.loss.kl_weight=0.1").train.keyed() == plain | {"loss": {"kl_weight": 0.1}}
    assert config_with("train.lora={}").train.keyed() == plain | {"lora": {}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["reward=gsm8k", "filter.policy=band"], "with one greedy answer a score is one of 0, 1"),
        (["reward=[gsm8k, format]"], "time-r1 cannot keep anything"),
        (["reward=gsm8k", "score={rollouts: 2, temperature: 1}", "filter={policy: band, high: 0.5}"], "0, 0.5, 1"),
        (["filter={policy: band, low: 0.5, high: 0.5}"], "no score is"),
        (["filter={max_samples: 2, min_samples: 3}"], "max_samples is below min_samples"),
        (
            ["per_round.1.filter.policy=bnad"],
            "In round 1, filter.policy: there is no policy 'bnad'. Did you mean 'band'?",
        ),
        (["reward=format"], "every part is shaping"),
        (["reward=iuo"], "Did you mean 'iou'?"),
        (["reward.options.mode=verl"], "one of: default, time-r1"),
        (["reward.weight=0"], "needs a weight above 0"),
        (["data.validation=null", "train.checkpoint=best"], "`best` needs data.validation"),
        (["data.validation=null", "train.eval_steps=5"], "train.eval_steps needs data.validation"),
        (["data.validation=null", "select.patience=1"], "need data.validation"),
        (["select.sets=[valid]"], "Did you mean 'validation'?"),
        (["infer.engine=vlm"], "Did you mean 'vllm'?"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(overrides, message):
    with pytest.raises(BadInput) as raised:
        require_feasible(config_with(*overrides))
    assert message in str(raised.value)


@pytest.mark.parametrize("fix", ["filter.policy=none", "filter.policy=gaussian", "score={rollouts: 2, temperature: 1}"])
def test_a_right_or_wrong_reward_is_accepted_where_something_can_be_kept(fix):
    assert require_feasible(config_with("reward=gsm8k", fix)) is None


@pytest.mark.parametrize("text", ["1e5", "null", "2026-01-01", "# no: comment\n\x85\U0001f600 ", "on"])
def test_saved_settings_come_back_as_they_were(tmp_path, text):
    config = load_config("gsm8k", ["train.lora={}", "per_round.1.train.epochs=2", "data.validation={a: 5, b: b.jsonl}"])
    config = config.model_copy(update={"prompt": config.prompt.model_copy(update={"system": text})})
    save_config(config, tmp_path / "saved.yaml")
    assert load_config(str(tmp_path / "saved.yaml")) == config


@pytest.mark.parametrize(
    ("settings", "plan"),
    [
        ([], "auto"),
        (["filter.max_samples=9", "score.budget=9"], "auto"),
        (["score={plan: fixed, rollouts: 4}"], "fixed"),
        (["score.rollouts=8"], "fixed"),
        (["per_round.1.score.over=all"], "fixed"),
        (["filter={policy: adaptive, high: 0.7}"], "auto"),
    ],
)
def test_the_default_policy_stays_and_ignores_no_setting_that_was_given(tmp_path, settings, plan):
    (mine := tmp_path / "mine.yaml").write_text("{model: m, reward: iou, data: {train: rows.jsonl}}")
    config = load_config(str(mine), settings)
    assert (config.filter.policy, config.score.plan) == ("adaptive", plan)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["filter.high=0.7"], "Add `policy: band` under `filter`"),
        (["per_round.1.filter.low=0.1"], "filter.low is a bound of `band`"),
        (["score.temperature=0.7", "score.budget=9"], "Set score.plan"),
    ],
)
def test_settings_that_the_default_policy_cannot_heed_are_refused(tmp_path, settings, message):
    (mine := tmp_path / "mine.yaml").write_text("{model: m, reward: iou, data: {train: rows.jsonl}}")
    with pytest.raises(BadInput, match=message):
        load_config(str(mine), settings)


@pytest.mark.parametrize("block", ["", "per_round.1."])
def test_an_outside_trainers_folder_holds_whether_it_comes_before_its_command_or_after(tmp_path, block):
    given = {f"{block}train.outside.folder": "/mine", f"{block}train.outside.command": "train {model} {data} {output}"}
    for settings in (given.items(), reversed(given.items())):
        lines = list(settings)
        in_a_file = load_text(tmp_path, "extends: smoke\n" + "".join(f"{key}: {value}\n" for key, value in lines))
        for config in (in_a_file, config_with(*map("=".join, lines))):
            save_config(config, tmp_path / "saved.yaml")
            assert for_round(load_config(str(tmp_path / "saved.yaml")), 1).train.outside.folder == "/mine"


def test_a_tilde_that_names_no_user_is_part_of_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    config = config_with("data.train=[~no-user/a.jsonl, ~/b.jsonl]", "notify=~no-user/hooks.py:tell")
    assert config.data.train == [f"{tmp_path}/~no-user/a.jsonl", "/home/me/b.jsonl"]
    assert config.notify == f"{tmp_path}/~no-user/hooks.py:tell"
    with pytest.raises(BadInput, match=r"'~no-user\.yaml' is neither a file"):
        load_config("~no-user.yaml")


def test_no_choices_are_offered_where_there_are_none():
    with pytest.raises(BadInput, match=r"has no set 'a'\. There are none\.$"):
        require_feasible(config_with("data.validation=null", "select.sets=[a]"))
