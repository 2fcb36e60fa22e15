import shutil

import pytest

from common import config_with, write_jsonl
from filterloop.config.task import PromptConfig
from filterloop.data import intake
from filterloop.data.prompts.codec import PromptCodec
from filterloop.errors import BadInput
from filterloop.records.intake import Splits
from filterloop.records.jobs import IntakeJob, JobFolder
from filterloop.records.samples import Sample


def codec_for(model, **settings):
    return PromptCodec(model, PromptConfig(**settings), trust_remote_code=False)


def test_the_template_fills_its_own_placeholders_and_no_others(tiny_model):
    codec = codec_for(tiny_model, system="Be brief.", template="{prompt} ({row.unit}) \\boxed{answer}")
    sample = Sample("id", "Is {row.answer} secret?", "yes", columns={"unit": "{prompt}", "answer": "yes"})
    assert (
        codec.render(sample)
        == "system: Be brief.\nuser: Is {row.answer} secret? ({prompt}) \\boxed{answer}\nassistant:"
    )
    with pytest.raises(ValueError, match="the column 'unit'"):
        codec.render(Sample("id", "text"))


def test_a_sample_keeps_its_own_system_message_and_earlier_turns(tiny_model):
    turns = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    text = codec_for(tiny_model, system="ours", template="<{prompt}>").render(Sample("id", turns))
    assert text == "system: s\nuser: u\nassistant: a\nuser: <u>\nassistant:"


def test_chat_template_arguments_reach_the_template(tiny_model):
    template = "{{ messages[0].content }}{% if not enable_thinking %} /no_think{% endif %}"
    codec = codec_for(tiny_model, chat_template=template, chat_template_args={"enable_thinking": False})
    assert codec.render(Sample("id", "hi")) == "hi /no_think"


def test_a_model_without_a_chat_template_gets_plain_text(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    for codec in (codec_for(base, system="Sums."), codec_for(tiny_model, system="Sums.", chat=False)):
        assert codec.render(Sample("id", "1+1=")) == "Sums.\n\n1+1="
    with pytest.raises(BadInput, match="no chat template"):
        codec_for(base, chat=True)


@pytest.mark.parametrize("stop", ["</answer>", "日本", "e doo"])
def test_a_stop_string_ends_the_text_wherever_the_tokens_break(tiny_model, stop):
    codec = codec_for(tiny_model, stop=[stop])
    text = "opens the door 日本 </answer> and more"
    tokens = codec.tokenizer.encode(text)
    length = next(n for n in range(1, len(tokens)) if codec.has_ended(tokens[:n]))
    assert stop not in codec.tokenizer.decode(tokens[: length - 1])
    assert codec.decode(tokens[:length]) == text[: text.index(stop) + len(stop)]


def test_intake_sets_aside_what_the_model_or_the_reward_cannot_take(tiny_model, tmp_path):
    rows = [
        {"prompt": "fine", "answer": [1, 2]},
        {"prompt": "x" * 3000, "answer": [1, 2]},
        {"prompt": "a", "answer": [2, 2]},
    ]
    config = config_with(f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}")
    intake.run(IntakeJob(config=config, tokenizer=tiny_model, output=tmp_path), JobFolder(tmp_path))
    report = Splits(tmp_path).report
    assert (report.train, report.example_prompt) == (1, "user: fine\nassistant:")
    assert [(row.row, row.reason) for row in report.set_aside] == [
        (2, "the prompt is longer than 2040 tokens (the model's context less max_completion_tokens)"),
        (3, "the answer's span has no length, which iou needs"),
    ]


def test_code_that_comes_with_a_model_runs_only_when_asked(tiny_model, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    marker = tmp_path / "ran"
    (model / "custom.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(marker)!r}, 'w').close()\n"
        "class Custom(PreTrainedTokenizerFast): pass\n"
    )
    (model / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": [null, "custom.Custom"]}}'
    )
    (model / "config.json").write_text("{}")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    assert config_with().trust_remote_code is False
    with pytest.raises(BadInput, match="trust_remote_code"):
        codec_for(model)
    assert not marker.exists()
    PromptCodec(model, PromptConfig(), trust_remote_code=True)
    assert marker.exists()
