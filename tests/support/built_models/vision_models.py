"""Small random vision-language models of each family, saved with their processors."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from filterloop.models.tiny import train_tokenizer
from filterloop.models.tiny_video import qwen_settings, qwen_tokenizer

QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
VISION_FAMILIES = (*QWEN, "smolvlm")

_TOWERS = {
    "qwen2_vl": {"depth": 1, "embed_dim": 64, "num_heads": 2, "mlp_ratio": 1, "hidden_size": 128},
    "qwen2_5_vl": {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 128,
        "fullatt_block_indexes": [1],
        "window_size": 56,  # so small that windows change the order of the patches
        "tokens_per_second": 2,
    },
    "qwen3_vl": {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 128,
        "deepstack_visual_indexes": [0],
        "num_position_embeddings": 16,
    },
}
_SMOLVLM_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<' + part.type + '>' }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def build_vision_model(family, folder):
    config, processor = _smolvlm() if family == "smolvlm" else _qwen(family)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _qwen(family):
    tokenizer = qwen_tokenizer()
    settings = qwen_settings(tokenizer)
    settings["text_config"]["rope_parameters"]["mrope_section"] = [6, 5, 5]
    images = transformers.Qwen2VLImageProcessor(patch_size=16 if family == "qwen3_vl" else 14)
    if family == "qwen3_vl":
        settings["text_config"]["head_dim"] = 32
        settings["text_config"]["rope_parameters"]["mrope_interleaved"] = True
        kind, videos = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor()
    else:
        kind = transformers.Qwen2VLProcessor if family == "qwen2_vl" else transformers.Qwen2_5_VLProcessor
        videos = transformers.Qwen2VLVideoProcessor()
    config = AutoConfig.for_model(family, vision_config=_TOWERS[family] | {"initializer_range": 0.08}, **settings)
    return config, kind(images, tokenizer, videos, tokenizer.chat_template)


def _smolvlm():
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
    special = ["<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>", *tiles]
    tokenizer = train_tokenizer(["\nFrame from 00:01: user assistant"] * 2, special, _SMOLVLM_TEMPLATE)
    tile = {"longest_edge": 32}
    images = transformers.SmolVLMImageProcessor(size={"longest_edge": 96}, max_image_size=tile)
    videos = transformers.SmolVLMVideoProcessor(size=tile, max_image_size=tile, fps=1, num_frames=8)
    processor = transformers.SmolVLMProcessor(images, tokenizer, videos, 4, _SMOLVLM_TEMPLATE)
    shape = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "initializer_range": 0.08}
    ends = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(
        "smolvlm",
        text_config=shape | ends | {"model_type": "llama", "vocab_size": len(tokenizer), "num_hidden_layers": 2},
        vision_config=shape | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
        scale_factor=2,
    )
    return config, processor
