"""The model, tokens and settings that both trainers are given."""

from dataclasses import dataclass
from pathlib import Path
from string import ascii_letters

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

LEARNING_RATE = 1e-6
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LETTERS = dict(enumerate(ascii_letters, 300))


def _qwen(width: int, mlp_width: int, layers: int, heads: int) -> dict[str, int]:
    return {
        "vocab_size": 151936,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    }


SHAPES = {
    "qwen2.5-0.5b": _qwen(896, 4864, 24, 14),
    "qwen2.5-1.5b": _qwen(1536, 8960, 28, 12),
    "qwen2.5-3b": _qwen(2048, 11008, 36, 16),
    "tiny": {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
}


@dataclass(frozen=True)
class Work:
    """One group a step."""

    prompt: int
    group: int
    completion: int
    engine: str | None
    """None: the completions are given, and only learning is timed."""

    def __str__(self) -> str:
        return f"{self.prompt:,} + {self.group} x {self.completion:,}"

    def prompt_tokens(self, step: int) -> list[int]:
        return _some_tokens(step, self.prompt).tolist()

    def prompt_text(self, step: int) -> str:
        return "".join(_LETTERS[token] for token in self.prompt_tokens(step))

    def completions(self) -> list[list[int]]:
        return _some_tokens(0, (self.group, self.completion)).tolist()


WORKS = {
    "video": Work(3700, 8, 200, "transformers"),
    "long-prompt": Work(8192, 8, 20, None),
    "long-answers": Work(512, 5, 1024, None),
    "short-answers": Work(512, 8, 20, "transformers"),
    "vllm": Work(64, 8, 256, "vllm"),
    "trivial": Work(16, 2, 4, "transformers"),
}


@dataclass(frozen=True)
class Setting:
    model: Path
    device: str
    steps: int
    """Timed, after one that is not."""
    server: str | None = None
    """The address of a vLLM server that generates."""
    reward_seconds: float = 0

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def is_half(self, work: Work) -> bool:
        """TRL's vLLM samples in bfloat16 on a CPU too, and has no setting for that."""
        return self.on_gpu or work.engine in ("vllm", "vllm-server")


def write_model(name: str, device: str, folder: Path, end: int | None = None) -> None:
    """Its tokenizer makes a token of each letter. By default its end token lies beyond those that can be drawn."""
    torch.manual_seed(0)
    if name in SHAPES:
        with torch.device(device):
            dtype = torch.bfloat16 if device == "cuda" else torch.float32
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **SHAPES[name]), dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(name)
    end = model.config.vocab_size if end is None else end
    vocabulary = {_LETTERS.get(token, f"<{token}>"): token for token in range(max(end + 1, model.config.vocab_size))}
    letters = Tokenizer(models.BPE(vocabulary, []))
    for config in (model.config, model.generation_config):
        config.bos_token_id = config.eos_token_id = config.pad_token_id = None
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=f"<{end}>", pad_token="<0>").save_pretrained(folder)


def _some_tokens(seed: int, shape: int | tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(seed).choice(list(_LETTERS), shape)
