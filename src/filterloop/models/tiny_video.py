"""Builds `generated:tiny-video`: a small Qwen2.5-VL that has learnt to say when a square is on screen, but not which.

It is warm-started on clips with one square, red or blue. So it can see and tell the time, and what is left for
reinforcement learning is to find, of two events, the one that was asked for.
"""

import random
from pathlib import Path
from typing import Any

import torch
from transformers import (
    Qwen2_5_VLConfig,
    Qwen2_5_VLForConditionalGeneration,
    Qwen2_5_VLProcessor,
    Qwen2VLImageProcessor,
    Qwen2VLVideoProcessor,
)

from filterloop import heartbeat
from filterloop.kernels.vision import Grid, grid_positions
from filterloop.models.loading import Model, save_weights
from filterloop.models.tiny import train_tokenizer
from filterloop.toys import clips

_END = "<|im_end|>"
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_POSITIONS_PER_SECOND = 2
_WARM_UP_STEPS = 160
_BATCH_SIZE = 16
_LEARNING_RATE = 1e-3


def qwen_tokenizer() -> Any:
    texts = [f"user:\n{clips.QUESTION}\nassistant: {second} to {second}" for second in range(clips.SECONDS + 1)]
    return train_tokenizer(texts, [_END, *_VISION_TOKENS.values()], _CHAT_TEMPLATE)


def qwen_settings(tokenizer: Any) -> dict[str, Any]:
    """Return a small config for any of Qwen's vision-language models, without its `vision_config`."""
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,  # vLLM's kernels take no heads narrower than 32
        "num_key_value_heads": 4,
        "initializer_range": 0.08,
        "max_position_embeddings": 4096,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [14, 1, 1]},
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _VISION_TOKENS.items()}
    return {"text_config": text, **ids}


def build_tiny_video_model(output: Path) -> None:
    tokenizer = qwen_tokenizer()
    processor = Qwen2_5_VLProcessor(Qwen2VLImageProcessor(), tokenizer, Qwen2VLVideoProcessor(), _CHAT_TEMPLATE)
    settings = qwen_settings(tokenizer)
    tower = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 1,
        "out_hidden_size": settings["text_config"]["hidden_size"],
        "fullatt_block_indexes": [0],
        "tokens_per_second": _POSITIONS_PER_SECOND,
    }
    torch.manual_seed(0)
    model = Qwen2_5_VLForConditionalGeneration(Qwen2_5_VLConfig(vision_config=tower, **settings))
    _warm_up(model, processor)
    save_weights(model, output)
    processor.save_pretrained(output)


def _warm_up(model: Model, processor: Any) -> None:
    rng = random.Random("warm-up")
    optimizer = torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, _WARM_UP_STEPS, pct_start=0.1)
    for _ in range(_WARM_UP_STEPS):
        heartbeat.beat()
        model(**_batch(processor, rng)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def _batch(processor: Any, rng: random.Random) -> dict[str, torch.Tensor]:
    drawn = [clips.draw_clip(rng, [rng.choice(list(clips.COLOURS))]) for _ in range(_BATCH_SIZE)]
    videos = processor.video_processor([clip.frames for clip in drawn], do_resize=False, return_tensors="pt")
    times, rows, columns = videos["video_grid_thw"][0].tolist()
    grid = Grid(times, rows // 2, columns // 2, _POSITIONS_PER_SECOND * clips.SECONDS / times)
    content = [{"type": "video"}, {"type": "text", "text": clips.QUESTION}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    prompt = prompt.replace(processor.video_token, processor.video_token * (grid.times * grid.rows * grid.columns))
    answers = [f" {start} to {end}" for clip in drawn for start, end in clip.spans.values()]
    tokens = processor.tokenizer([prompt + answer + _END for answer in answers], return_tensors="pt").input_ids
    labels = tokens.clone()
    labels[:, : len(processor.tokenizer.encode(prompt))] = -100
    positions = grid_positions((tokens[0] == processor.video_token_id).numpy(), [grid])
    position_ids = torch.from_numpy(positions)[:, None].expand(-1, _BATCH_SIZE, -1)
    return {"input_ids": tokens, "labels": labels, "position_ids": position_ids, **videos}
