"""The defaults that depend on the model, the data or another setting."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from common import config_with
from filterloop.api.converting import convert_arguments
from filterloop.config.defaults import decided
from filterloop.config.loading import load_config, save_config
from filterloop.config.schema import Config
from filterloop.config.yaml_text import yaml_text
from filterloop.recipes import RECIPES
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.intake import IntakeReport
from filterloop.report.plan import Plan
from filterloop.runtime.defaults import data_defaults, model_defaults
from launch_commands import COMMANDS

LEAST = {"model": "ann/base", "reward": "gsm8k", "data": {"train": "/rows.jsonl"}}
THINKS = "{{ messages }}<think>"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("least.yaml").write_text(json.dumps(LEAST))


def model_with(name="model", context=32768, template="{{ messages }}"):
    (folder := Path(name)).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"text_config": {"max_position_embeddings": context}}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return Checkpoint(model=folder)


def as_run(*overrides, name="least.yaml", samples=7000, **model):
    """The config with which a run would train."""
    config = load_config(name, overrides)
    config = decided(config, model_defaults(config, [model_with(**model)]))
    return decided(config, data_defaults(config, SimpleNamespace(train=samples)))


def dependent(config):
    train = config.train
    return config.data.validation, config.prompt.max_completion_tokens, train.steps, train.epochs, train.learning_rate


def test_a_model_data_and_a_reward_are_enough():
    assert dependent(as_run()) == ({"validation": "auto"}, 1024, 100, None, 1e-6)
    assert as_run("train.lora={}").train.learning_rate == 1e-5


def test_what_is_given_is_kept_even_if_it_is_null_or_the_earlier_default():
    given = "data.validation=null", "prompt.max_completion_tokens=256", "train={lora: {}, learning_rate: 1e-6}"
    assert dependent(as_run(*given, "train.epochs=1")) == ({}, 256, None, 1, 1e-6)
    assert as_run("train.steps=null").train.steps_in_round(7000) == 875


@pytest.mark.parametrize(
    ("settings", "model", "tokens"),
    [
        ([], {"context": None}, 1024),
        ([], {"context": 2048}, 512),
        (["prompt.max_tokens=1100"], {"context": 2048}, 948),
        (["prompt.max_tokens=9000"], {"context": 2048}, 512),
        ([], {"template": THINKS}, 4096),
        ([], {"template": "<|channel|>analysis<|message|>"}, 4096),
        ([], {"template": THINKS, "context": 8192}, 2048),
        (["prompt.chat_template_args={enable_thinking: false}"], {"template": THINKS}, 1024),
        (["prompt.chat_template=plain"], {"template": THINKS}, 1024),
        (["tools=python"], {}, 4096),
        (["train.max_completion_tokens=3000"], {}, 3000),
    ],
)
def test_the_length_limit_follows_the_model(settings, model, tokens):
    assert as_run(*settings, **model).prompt.max_completion_tokens == tokens


def test_models_that_are_compared_get_one_limit_that_fits_them_all():
    models = [model_with("thinks", template=THINKS), model_with("short", context=8192)]
    assert model_defaults(load_config("least.yaml"), models) == {"prompt.max_completion_tokens": 2048}


@pytest.mark.parametrize(
    ("settings", "samples", "steps"),
    [
        ([], 800, None),
        ([], 801, 100),
        (["train.prompts_per_step=128"], 7000, None),
        (["train.order=pool"], 7000, None),
        (["train.outside.command=train {model} {data} {output}"], 7000, None),
    ],
)
def test_a_round_is_an_epoch_unless_that_is_long_and_can_be_cut(settings, samples, steps):
    assert as_run(*settings, samples=samples).train.steps == steps


def test_keys_hold_the_new_defaults_and_leave_out_the_earlier_ones():
    """Stages that were stored under the earlier defaults have keys without these settings."""
    new, earlier = as_run("train.lora={}"), Config.model_validate(LEAST | {"train": {"lora": {}}})
    assert (earlier.prompt.keyed(), earlier.train.keyed()) == ({}, {"lora": {}})
    assert dependent(earlier) == ({}, 256, None, None, 1e-6)
    assert new.prompt.keyed() == {"max_completion_tokens": 1024}
    assert new.train.keyed() == {"lora": {}, "steps": 100, "learning_rate": 1e-5}
    typed = as_run("prompt.max_completion_tokens=1024", "train={lora: {}, steps: 100, learning_rate: 1e-5}")
    assert typed == new


def test_a_run_of_an_earlier_release_keeps_its_values():
    earlier = Config.model_validate(LEAST | {"train": {"lora": {}}})
    Path("stored.yaml").write_text(yaml_text(earlier.model_dump(mode="json")))
    assert as_run(name="stored.yaml") == earlier


def test_a_saved_config_keeps_what_was_decided_and_leaves_the_rest_open():
    save_config(load_config("least.yaml"), Path("early.yaml"))
    assert as_run(name="early.yaml", context=2048) == as_run(context=2048)
    for samples in (100, 7000):
        save_config(first := as_run(context=2048, samples=samples), Path("late.yaml"))
        assert as_run(name="late.yaml", context=32768, samples=7100 - samples) == first


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_relies_on_none_of_them(recipe):
    config = load_config(recipe)
    assert config.undecided <= ({"train.steps", "train.epochs"} if config.only_evaluates else set())
    assert "auto" not in config.data.validation.values()
    assert load_config(recipe, ["train.lora={}"]).train.learning_rate == config.train.learning_rate or config.evaluate


@pytest.mark.parametrize("system", COMMANDS)
def test_a_converted_config_relies_on_none_of_them(system):
    Path("mine.yaml").write_text(convert_arguments(system, COMMANDS[system], Path()).text)
    config = load_config("mine.yaml")
    assert not config.undecided
    assert "auto" not in config.data.validation.values()


def test_a_converted_lora_run_keeps_its_systems_learning_rate():
    words = ["--model_name_or_path", "a/b", "--dataset_name", "a/rows", "--reward_funcs", "accuracy_reward"]
    Path("mine.yaml").write_text(convert_arguments("trl", [*words, "--use_peft"], Path()).text)
    assert dependent(as_run(name="mine.yaml")) == ({}, 512, None, 3, 1e-6)


def test_auto_is_a_file_only_where_there_is_one():
    assert config_with("data.validation={near: auto}").data.validation == {"near": "auto"}
    Path("auto").touch()
    assert config_with("data.validation=auto").data.validation == {"validation": [str(Path("auto").absolute())]}


def test_the_plan_counts_each_rounds_steps_and_rollouts():
    counts = {"train": 1000, "validation": {"near": 30, "far": 20}, "test": 7, "longest_prompt_tokens": 90}
    report = IntakeReport(**counts, set_aside=[], warnings=[], example_prompt="")
    config = as_run("filter={policy: band, max_samples: 300}", "per_round.2.train.epochs=2", samples=1000)
    plan = Plan.of(config, report, context=4096, peak_memory_bytes=3 * 2**30)
    assert (plan.steps, plan.max_prompt_tokens) == ([100, 100, 76], 4096 - 1024)
    training = 8 * (800 + (2 * 300 + 24 * 8) + 2 * 300)
    assert dict(plan.rollouts) == {"training": training, "scoring": 8 * 1600, "validation": 4 * 50, "test": 14}
    assert "100 + 100 + 76, 276 in all; an epoch has 125" in "\n".join(plan.describe(trains_outside=False))
    assert "learning rate" not in "\n".join(plan.describe(trains_outside=True))
