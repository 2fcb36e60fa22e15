import json

import pytest
from transformers import AutoTokenizer

from common import shared
from filterloop.errors import BadInput
from media_files import Intake
from scripted_episodes import TOOLS

pytestmark = pytest.mark.lengthy

ASKED = [{"question": "What is 6 times 7?", "answer": 42}]
MULTIPLY, ECHO = f"'{TOOLS}:multiply'", f"'{TOOLS}:echo'"


@pytest.fixture(autouse=True)
def described_here(monkeypatch):
    """A child would take seconds to import transformers each time."""
    from filterloop.tools.host import Host
    from filterloop.tools.toolbox import Toolbox

    monkeypatch.setattr(Toolbox, "describe", lambda self: Host(self._config.tools, self._config.environment).describe())


@pytest.fixture
def take_in(chat_model, tmp_path):
    return lambda rows, *settings, name="qwen2_5": Intake(
        tmp_path, chat_model(name), rows, "reward=exact_match", *settings
    )


def names(sample):
    return [tool["function"]["name"] for tool in sample.tools]


def test_a_row_is_offered_all_tools_or_those_that_it_lists(take_in):
    rows = [ASKED[0] | {"tools": listed} for listed in (None, [{"name": "echo"}], [{"name": "search"}])]
    taken = take_in(rows, f"tools=[{MULTIPLY}, {ECHO}]")
    assert list(map(names, taken.samples)) == [["multiply", "echo"], ["echo"]]
    assert "Multiply two numbers." in taken.report.example_prompt
    assert [(row.row, row.detail) for row in taken.report.set_aside] == [(3, "search")]


def test_an_environments_rows_need_no_prompt_and_keep_their_secrets(take_in):
    rows = [{"secret": f"word {number}", "input": "hidden"} for number in range(10)]
    rows[-1]["prompt"] = [{"role": "system", "content": "Play."}]
    taken = take_in(rows, f"environment={TOOLS}:Guessing", "reward=environment", "data.validation=3")
    assert (len({sample.id for sample in taken.samples}), taken.report.validation) == (7, {"validation": 3})
    assert not any("-" in sample.id for sample in taken.samples), "no id depends on the order of the rows"
    assert "hidden" not in taken.report.example_prompt
    assert not any("secret" in warning or "flatter" in warning for warning in taken.report.warnings)
    assert ". Guess." in taken.report.example_prompt
    assert taken.report.longest_prompt_tokens > len(taken.prompts[0].tokens) + 1024


@pytest.mark.parametrize(
    ("settings", "name", "message"),
    [
        ([f"tools={TOOLS}:undocumented"], "qwen2_5", "undocumented cannot be described to the model"),
        ([f"tools=[{MULTIPLY}, '{TOOLS}:Counter']"], "qwen2_5", "Counter cannot be described"),
        ([f"environment={TOOLS}:RewardingCounter"], "qwen2_5", "has get_reward, which `reward` would leave out"),
        ([f"environment={TOOLS}:Counter", "reward=environment"], "qwen2_5", "The environment gives no reward"),
        ([f"environment={TOOLS}:Counter"], "qwen2_5", "On the first row .* missing 1 required .* 'target'"),
        ([f"environment={TOOLS}:draw"], "qwen2_5", "int needs a method reset"),
        ([f"tools={MULTIPLY}"], "smollm2", "(?i)tool.* give prompt.chat_template"),
        ([f"tools={MULTIPLY}", "prompt.chat=false"], "qwen2_5", "need a chat template"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(take_in, settings, name, message):
    with pytest.raises(BadInput, match=message):
        take_in(ASKED, *settings, name=name)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_real_conversations_with_tools_render_as_transformers_renders_them(take_in, chat_model, name):
    conversations = [episode["traj"] for episode in json.loads(shared("data/tool_episodes/airline.json").read_text())]
    taken = take_in([{"messages": messages, "answer": "done"} for messages in conversations], name=name)
    tokenizer = AutoTokenizer.from_pretrained(chat_model(name))
    for message in (message for messages in conversations for message in messages):
        # transformers takes arguments as a mapping, and the file has them as OpenAI sends them.
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        message["content"] = message["content"] or ""
    expected = [
        tokenizer.apply_chat_template(one, add_generation_prompt=True, return_dict=False) for one in conversations
    ]
    assert [prompt.tokens for prompt in taken.prompts] == expected
