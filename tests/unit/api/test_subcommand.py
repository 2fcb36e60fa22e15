"""A config that is given as a mapping."""

from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from filterloop.api.running import run
from filterloop.api.subcommand import config_arguments
from filterloop.config.loading import load_config
from filterloop.config.yaml_text import parse_yaml
from filterloop.errors import BadInput
from filterloop.recipes import RECIPES


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FILTERLOOP_HOME", raising=False)
    (tmp_path / "scratch").mkdir()


def loaded(mapping):
    return load_config(*config_arguments(mapping, Path("scratch")))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_mapping_means_what_the_same_file_does(recipe):
    assert loaded(parse_yaml(RECIPES[recipe].read_bytes())).model_dump() == load_config(recipe).model_dump()


def test_pythons_own_types_are_taken_and_paths_start_at_the_working_directory(tmp_path):
    system = 'Answer: #### "N"\n\\boxed{} 🙂'
    config = loaded(
        {
            "extends": "smoke",
            "data": MappingProxyType({"train": Path("rows.jsonl")}),
            "train": {"learning_rate": np.float64(1e-5), "steps": np.int64(3), "betas": (0.5, 0.75)},
            "prompt.system": system,
            "per_round": {1: {"train.steps": 2}},
        }
    )
    assert config.data.train == [str(tmp_path / "rows.jsonl")]
    assert (config.train.learning_rate, config.train.steps, config.train.betas) == (1e-5, 3, (0.5, 0.75))
    assert (config.prompt.system, config.per_round[1]) == (system, {"train.steps": 2})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"reward": [{"name": len}]},), r"reward.name: .* file.py:name"),
        (({"data": {"train": object()}},), "data.train: a setting cannot be"),
        ((["smoke"],), "not a list"),
        (("smoke", "rounds=1"), "lists of texts"),
    ],
)
def test_what_no_other_process_could_use_is_refused(arguments, message):
    with pytest.raises(BadInput, match=message):
        run(*arguments)


@pytest.mark.lengthy
def test_a_commands_error_is_raised_and_not_printed_too(capsys):
    with pytest.raises(BadInput, match="learning_rate"):
        run({"extends": "smoke", "train": {"lr": 1e-3}})
    assert "learning_rate" not in capsys.readouterr().err
