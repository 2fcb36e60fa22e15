"""Builds `generated:tiny`, a two-layer Llama that answers with some span, and trains the tiny models' tokenizers.

A random model would earn no reward at all. This one's spans overlap the truth by varying amounts, so its groups
have something to teach and a filter has something to decide.
"""

import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from filterloop import heartbeat
from filterloop.models.loading import Model, save_weights
from filterloop.records.jobs import JobFolder, TinyModelJob
from filterloop.toys.timeline import timeline_rows

_END = "<|end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_WARM_UP_STEPS = 60
_BATCH_SIZE = 8


def run(job: TinyModelJob, folder: JobFolder) -> None:
    if job.sees_video:
        from filterloop.models.tiny_video import build_tiny_video_model

        build_tiny_video_model(job.output)
    else:
        build_tiny_model(job.output)


def build_tiny_model(output: Path) -> None:
    rows = list(timeline_rows(_WARM_UP_STEPS * _BATCH_SIZE, "warm-up"))
    prompts = [f"user: {row['messages'][0]['content']}\nassistant:" for row in rows]
    rng = random.Random(0)
    replies = [f" {rng.randint(0, 9)} to {rng.randint(10, 25)}" for _ in rows]
    tokenizer = train_tokenizer(prompts + replies, [_END], _CHAT_TEMPLATE)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,  # vLLM's kernels take no heads narrower than 32
        num_key_value_heads=1,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    _warm_up(model, tokenizer(prompts).input_ids, tokenizer([reply + _END for reply in replies]).input_ids)
    save_weights(model, output)
    tokenizer.save_pretrained(output)


def train_tokenizer(texts: list[str], special_tokens: list[str], chat_template: str) -> PreTrainedTokenizerFast:
    """Train a byte-level tokenizer, which takes any text. The first special token ends a turn."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=512, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    end = special_tokens[0]
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=end, pad_token=end, chat_template=chat_template
    )


def _warm_up(model: Model, prompts: list[list[int]], replies: list[list[int]]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    examples = list(zip(prompts, replies, strict=True))
    for start in range(0, len(examples), _BATCH_SIZE):
        heartbeat.beat()
        batch = examples[start : start + _BATCH_SIZE]
        tokens = pad_sequence([torch.tensor(prompt + reply) for prompt, reply in batch], batch_first=True)
        labels = [torch.tensor([-100] * len(prompt) + reply) for prompt, reply in batch]
        model(input_ids=tokens, labels=pad_sequence(labels, batch_first=True, padding_value=-100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
