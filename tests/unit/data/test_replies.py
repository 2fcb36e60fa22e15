"""The tokens that a reply given as text is taught and scored by."""

import pytest

from filterloop.config.task import PromptConfig
from filterloop.data.prompts.codec import PromptCodec
from filterloop.data.prompts.replies import scored_tokens, sft_tokens
from filterloop.records.samples import Sample

CLOSED_TURNS = (
    "{% for message in messages %}{{ message.role }}\n{{ message.content }}<|end|>\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n\n{% endif %}"
).replace("\n\n", "{{ '\\n' }}")


@pytest.mark.parametrize(
    ("settings", "scored", "taught"),
    [
        ({"chat_template": CLOSED_TURNS}, "Yes.<|end|>\n", "Yes.<|end|>"),
        ({}, " Yes.\n<|end|>", " Yes.\n<|end|>"),
        ({"chat": False}, "  Yes.<|end|>", "  Yes.<|end|>"),
    ],
)
def test_a_reply_is_closed_as_the_template_closes_it(tiny_model, settings, scored, taught):
    codec = PromptCodec(tiny_model, PromptConfig(**settings), trust_remote_code=False)
    sample = Sample("id", "Is it?")
    assert codec.tokenizer.decode(scored_tokens(codec, sample, "  Yes.")) == scored
    assert codec.tokenizer.decode(sft_tokens(codec, sample, "  Yes.")) == taught
