import re
import runpy
import shlex

import pytest

from common import REPOSITORY
from filterloop.cli.main import main
from filterloop.config.fields import FIELDS, general, is_block
from filterloop.config.loading import load_config
from filterloop.recipes import RECIPES
from manual import PAGES, blocks, shown_commands

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_settings_page_is_current():
    script = runpy.run_path(str(REPOSITORY / "scripts/settings_page.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/settings_page.py"


@every_page
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@every_page
def test_the_settings_that_a_page_names_exist(page):
    text = page.read_text()
    if page.name.startswith("from-"):
        text = re.sub(r"^\|.*?\|", "", text, flags=re.MULTILINE)  # the other system's column
    for key in re.findall(r"`([a-z_]+(?:\.\w+)+)(?:: [^`]*)?`", text):
        block, _, name = general(key).rpartition(".")
        is_a_file = name in ("csv", "html", "json", "jsonl", "parquet", "py", "yaml", "zip")
        assert general(key) in FIELDS or is_a_file or not (is_block(block) or block == "reward"), key


@every_page
def test_the_commands_that_a_page_shows_take_their_options(page):
    for line in shown_commands(page):
        for shown in re.findall(r"(?:^|&& |\$\()filterloop ([^&|>)]*)", line):
            name, *words = shlex.split(shown.partition(" -- ")[0])
            taken = {
                option
                for parameter in main.commands[name].params
                for option in (*parameter.opts, *parameter.secondary_opts)
            }
            assert {word for word in words if word.startswith("--")} <= taken, line


@every_page
def test_the_configs_that_a_page_shows_load(page, tmp_path):
    """Most are a part of a config, so each is laid over one that has the required settings."""
    (tmp_path / "mine.yaml").write_text("{model: generated:tiny, reward: iou, data: {train: train.jsonl}}")
    for text in (text for language, _, text in blocks(page) if language == "yaml"):
        (tmp_path / "shown.yaml").write_text(text if "extends:" in text else f"extends: mine.yaml\n{text}")
        assert load_config(str(tmp_path / "shown.yaml")).model


def test_every_page_command_and_recipe_is_listed():
    readme, running, recipes = (
        (REPOSITORY / name).read_text() for name in ("README.md", "docs/running.md", "docs/recipes.md")
    )
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(REPOSITORY)})" not in readme] == []
    assert [name for name in main.commands if not re.search(rf"^\| `{name}\b", running, re.MULTILINE)] == []
    assert [name for name in RECIPES if f"| `{name}` |" not in recipes] == []
