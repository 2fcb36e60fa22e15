"""Every chat template that the installed TRL ships. What each family's models write is noted here, not derived."""

import re
from importlib.metadata import distribution
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from trl import GRPOTrainer
from trl import chat_template_utils as trl

from built_models.scripted_models import TAGS, byte_tokenizer, recited
from common import config_with
from filterloop.config.task import PromptConfig
from filterloop.data.prompts.codec import PromptCodec
from filterloop.data.prompts.replies import sft_tokens
from filterloop.data.prompts.turns import TurnCodec
from filterloop.errors import BadInput
from filterloop.records.samples import Sample
from filterloop.rewards.grader import Grader

pytestmark = pytest.mark.lengthy

TEMPLATES = sorted(distribution("trl").locate_file("trl/chat_templates").glob("*.jinja"))
EOS = "<|endoftext|>"


class Form(NamedTuple):
    end: str
    think: str = "<think>"
    then_answer: str = "</think>"


# The longest name that a template's file starts with holds. Models that do not reason are asked to use <think>.
FORMS = {
    "cohere": Form("<|END_OF_TURN_TOKEN|>"),
    "cohere2": Form("<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
    "deepseek": Form("<\uff5cend▁of▁sentence\uff5c>"),
    "gemma": Form("<end_of_turn>"),
    **dict.fromkeys(["gemma4", "diffusion_gemma"], Form("<turn|>", "<|channel>thought\n", "\n<channel|>")),
    "glm": Form("<|user|>"),
    "gptoss": Form(
        "<|return|>", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
    ),
    **dict.fromkeys(["idefics", "smolvlm"], Form("<end_of_utterance>")),
    "inkling": Form(
        "<|end_message|><|content_model_end_sampling|>",
        "<|content_thinking|>",
        "<|end_message|><|message_model|><|content_text|>",
    ),
    "laguna": Form("</assistant>"),
    "llama3": Form("<|eot_id|>"),
    "llava": Form("</s>"),
    "mistral": Form(EOS),
    **dict.fromkeys(["mistral_large", "mistral_medium"], Form(EOS, "[THINK]", "[/THINK]")),
    "muse": Form("<|eot|>", " to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
    **dict.fromkeys(["phi3", "phi4_mini"], Form("<|end|>")),
    **dict.fromkeys(["lfm2", "nemotron", "olmo3", "phi4", "qwen", "smollm"], Form("<|im_end|>")),
}
SAMPLE = Sample("id", "What is 6 times 7?", "42")
THINKING = {"enable_thinking": True, "thinking": True}


@pytest.fixture(scope="module")
def grader():
    config = config_with("reward=[math, format]")
    with Grader(config.reward, config.grading) as started:
        yield started


@pytest.fixture
def codec_with(monkeypatch, tmp_path):
    def build(file, form, **arguments):
        """All marks are special tokens, and no config names the end of the turn."""
        source = file.read_text()
        marks = re.findall(r"<\|[\w:]+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|</?\w+>|\[/?[A-Z_]+\]", source + "".join(form))
        tokenizer = byte_tokenizer(source, sorted({*marks, *TAGS}))
        monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: tokenizer)
        return PromptCodec(tmp_path, PromptConfig(chat_template_args=arguments), trust_remote_code=False)

    return build


def test_there_are_many():
    assert len(TEMPLATES) > 100


@pytest.mark.parametrize("file", TEMPLATES, ids=lambda file: file.stem)
def test_a_turn_in_the_templates_own_form_is_graded_and_ended(file, codec_with, grader):
    form = FORMS[max(filter(file.name.startswith, FORMS), key=len)]
    codec = codec_with(file, form)

    def said(text):
        group = recited(codec, grader, SAMPLE, text)
        [rollout] = group.rollouts
        return rollout.score, rollout.finish_reason, codec.tokenizer.decode(group.trajectories[0].token_ids), rollout

    prompt = codec.tokenizer.decode(codec.encode(SAMPLE))
    assert prompt.count(SAMPLE.prompt) == 1
    assert prompt.count("<s>") <= 1
    assert codec.prompt(Sample("templated", prompt)) == codec.prompt(SAMPLE)
    assert codec.tokenizer.decode(sft_tokens(codec, SAMPLE, "42")).endswith((form.end, *other_ends(file)))

    if prompt.rstrip().endswith(("</think>", "<channel|>")):  # it reasons only when it is asked to
        assert said(f"42{form.end}41")[:3] == (1, "stop", f"42{form.end}")
        codec = codec_with(file, form, **THINKING)
        prompt = codec.render(SAMPLE)
    think = "" if prompt.rstrip().endswith("<think>") else form.think

    right = f"{think}Maybe \\boxed{{41}}? No.{form.then_answer}<answer>42</answer>{form.end}"
    *outcome, rollout = said(right + "<answer>41</answer>")
    assert outcome == [1, "stop", right]
    assert rollout.parts == {"math": 1, "format": 1}
    assert said(f"{think}Maybe \\boxed{{42}}? No.{form.then_answer}It is 41.{form.end}")[:2] == (0, "stop")
    assert said(f"{think}It may be \\boxed{{42}}, but")[:2] == (0, "length")


def other_ends(file):
    """OLMo closes a dialogue's last turn by the EOS token."""
    return [EOS] if file.name.startswith("olmo3") else []


# These families end a call with a token of its own, which their generation configs name.
CALL_ENDS = {
    "gptoss": "<|call|>",
    "glm": "<|observation|>",
    "gemma4": "<|tool_response>",
    "diffusion": "<|tool_response>",
}


@pytest.mark.parametrize(
    "file", [file for file in TEMPLATES if "training" not in file.name], ids=lambda file: file.stem
)
def test_what_lies_between_turns_is_what_the_template_and_trl_write(file, codec_with):
    codec = codec_with(file, FORMS[max(filter(file.name.startswith, FORMS), key=len)])
    tokenizer = codec.tokenizer
    codec.end_tokens |= {
        tokenizer.convert_tokens_to_ids(end) for name, end in CALL_ENDS.items() if file.name.startswith(name)
    }
    turns, closed, follow_up = TurnCodec(codec), [tokenizer.eos_token_id], {"role": "user", "content": "And now?"}
    between = tokenizer.decode(turns.answering(closed, [follow_up]).tokens)
    whole = codec.render(Sample("id", [*SAMPLE.messages, {"role": "assistant", "content": "42"}, follow_up]))
    assert "And now?" in between
    assert whole.endswith(between)

    try:
        turns.expect_calls()
    except BadInput:
        assert not (trl.supports_tool_calling(tokenizer) and trl_can_parse(tokenizer))
        return
    results = [{"role": "tool", "name": "f", "content": text} for text in ("one", "two")][
        : 1 if "llama" in file.name else 2
    ]
    own = None if trl.is_chat_template_prefix_preserving(tokenizer) else trl.get_training_chat_template(tokenizer)
    trainer = SimpleNamespace(
        _is_vlm=False,
        processing_class=tokenizer,
        _tokenizer=tokenizer,
        chat_template=own,
        chat_template_kwargs={},
        eos_token_ids=codec.end_tokens,
    )
    assert turns.answering(closed, results).tokens == GRPOTrainer._get_tool_suffix_ids(trainer, results)


def trl_can_parse(tokenizer):
    try:
        return bool(trl.add_response_schema(tokenizer))
    except ValueError:
        return False
