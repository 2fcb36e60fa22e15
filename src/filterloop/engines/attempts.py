"""From a completion to what is graded."""

from filterloop.data.prompts.chat_template import END_THINK, THINK
from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Reported
from filterloop.records.samples import Prompt
from filterloop.rewards.functions import Attempt


def read_tokens(codec: PromptCodec, token_ids: list[int]) -> Reported:
    return Reported(codec.decode(token_ids), "stop" if codec.has_ended(token_ids) else "length", len(token_ids))


def attempt_of(codec: PromptCodec, prompt: Prompt, report: Reported, token_ids: list[int]) -> Attempt:
    opening, text = prompt.opening, codec.renderer.form.retagged(report.text)
    is_cut_off = report.finish_reason == "length"
    is_reasoning = THINK in opening.rpartition(END_THINK)[2]
    if report.reasoning:
        closing = "" if is_cut_off and not text else END_THINK
        text = ("" if is_reasoning else THINK) + report.reasoning + closing + text
    elif report.reasoning is not None and is_reasoning and not is_cut_off and END_THINK not in text:
        text = END_THINK + text
    elif opening[-1:].strip() and not text[:1].isspace():
        opening += codec.lost_space(token_ids)
    return Attempt(report.text, token_ids, opening, is_cut_off, None if text == report.text else text)
