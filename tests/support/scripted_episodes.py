"""Small random models with real chat templates, and an engine that gives scripted replies."""

import json
import re
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from trl import chat_template_utils

from common import USER_CODE, infer_job
from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Completion
from filterloop.models.tiny import train_tokenizer
from filterloop.records.rollouts import plan_training_groups
from filterloop.rollouts.reward_models import grader_for
from filterloop.rollouts.source import source_for
from filterloop.tools.host import Host

TOOLS = USER_CODE / "tools.py"
PARITY = (f"environment={TOOLS}:Parity", "reward=environment", "prompt.max_completion_tokens=80")
_END = {"llama": "<|eot_id|>"}


def template(name):
    return getattr(chat_template_utils, f"{name}_chat_template")


@cache
def chat_model(folder, name):
    """The template's control tokens are special tokens, as in the real tokenizer."""
    source, end = template(name), _END.get(name[:5], "<|im_end|>")
    marks = [mark for mark in dict.fromkeys(re.findall(r"<\|\w+\|>", source)) if mark != end]
    tokenizer = train_tokenizer([source], [end, *marks, "<|begin_of_text|>"], source)
    tokenizer.bos_token = "<|begin_of_text|>" if name.startswith("llama") else None
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=65536, bos_token_id=None, eos_token_id=0, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder / name)
    tokenizer.save_pretrained(folder / name)
    return folder / name


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Scripted:
    """Rollout i of each group says scripts[i], turn by turn. It stops where a real engine would."""

    def __init__(self, codec, scripts):
        self.codec, self.scripts, self.requests, self._owners = codec, scripts, [], {}

    def generate(self, requests):
        for request in requests:
            self.requests.append(request)
            if request.history:
                owners = [self._continued(request.prompt)]
            else:
                begun = sum(len(one.seeds) for one in self.requests if not one.history)
                owners = [(place % len(self.scripts), 0) for place in range(begun - len(request.seeds), begun)]
            yield request.id, [self._reply(request, *owner) for owner in owners]

    def _continued(self, prompt):
        known = [tokens for tokens, owners in self._owners.items() if owners and tuple(prompt[: len(tokens)]) == tokens]
        return self._owners[max(known, key=len)].pop(0)

    def _reply(self, request, script, turn):
        tokenizer = self.codec.tokenizer
        tokens = tokenizer.encode(self.scripts[script][turn] + tokenizer.eos_token, add_special_tokens=False)
        length = next(count for count in range(1, len(tokens) + 1) if self.codec.has_ended(tokens[:count]))
        tokens = tokens[: min(length, request.sampling.max_tokens)]
        self._owners.setdefault((*request.prompt, *tokens), []).append((script, turn + 1))
        return Completion(tokens)


@contextmanager
def playing(model, *overrides):
    """Yields a function that plays a group of each sample by the scripts, with real tools and rewards."""
    settings = ("reward=exact_match", "prompt.max_completion_tokens=600", *overrides)
    job = infer_job(
        model, model, *(setting.replace("TOOLS", str(TOOLS)) for setting in settings), longest_prompt_tokens=3000
    )
    codec, config = PromptCodec.for_job(job), job.config
    tools = Host(config.tools, config.environment).describe().schemas or None
    engine = Scripted(codec, [])

    def play(samples, scripts, seed=0):
        engine.__init__(codec, scripts)
        offered = [replace(sample, tools=tools) for sample in samples]
        return list(source.begin(plan_training_groups(offered, len(scripts), config, (seed,))))

    play.engine, play.codec = engine, codec
    with grader_for(job) as grader, closing(source_for(job, engine, codec, grader)) as source:
        play.source = source
        yield play
