"""Finding and loading the model that an outside trainer has saved, and measuring what training has done to it."""

import json
import re
import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from filterloop import heartbeat
from filterloop.data.prompts.codec import PromptCodec
from filterloop.errors import BadInput, StageFailed
from filterloop.models.loading import Model, load_merged
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import OutsideJob
from filterloop.records.rollouts import Rollout
from filterloop.records.samples import message_text, read_ids, stream_samples
from filterloop.training.guessing import best_of_first_step, over_guessing

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")
_ENTRIES_SHOWN = 8
_PROMPTS = 4
# The model runs on the host's CPU.
_MOST_TOKENS = 64


def holds_models(output: Path) -> bool:
    return any(map(_holds_a_model, output.glob("**")))


def find_result(output: Path, pattern: str | None) -> Path:
    """Return the saved model's folder. Of several, take the one with the highest numbers in its path."""
    if pattern in (None, ".") and _holds_a_model(output):
        return output
    found = sorted(filter(_holds_a_model, output.glob(pattern or "**") if pattern != "." else ()), key=_numbers)
    if not found:
        held = ", ".join(sorted(entry.name for entry in output.iterdir())[:_ENTRIES_SHOWN]) or "nothing"
        raise StageFailed(
            f"the outside trainer saved no model in {output / (pattern or '')}. Its output holds {held}. It should "
            "save in Hugging Face's format, as `save_pretrained` does."
        )
    last = [folder.relative_to(output) for folder in found if _numbers(folder) == _numbers(found[-1])]
    unnumbered = [folder.relative_to(output) for folder in found if _numbers(folder) == _numbers(output)]
    if len(rivals := sorted({*last, *unnumbered})) > 1:
        raise StageFailed(
            f"the outside trainer saved several models ({', '.join(map(str, rivals))}). Name one, as with "
            f"`filterloop resume --set train.outside.result={rivals[-1]}`."
        )
    return found[-1]


def load_result(job: OutsideJob, folder: Path, start: Path) -> Model:
    """An adapter is merged into `start`, the model that the trainer was given."""
    if (folder / "adapter_config.json").is_file():
        # In bfloat16 most of a small update would vanish.
        checkpoint, dtype = Checkpoint(model=start, adapter=folder), "float32"
    else:
        saved = _config(folder)  # perhaps by an older transformers
        checkpoint, dtype = Checkpoint(model=folder), str(saved.get("dtype") or saved.get("torch_dtype") or "float32")
    try:
        model = load_merged(job, checkpoint, dtype)
    except BadInput as error:
        raise StageFailed(f"the outside trainer's model is not whole. {error}") from None
    if (kind := model.config.model_type) != (expected := _config(start).get("model_type")):
        raise StageFailed(f"the outside trainer was given a {expected} model, and saved a {kind} in {folder}.")
    for name, weight in model.named_parameters():
        heartbeat.beat()
        if not weight.isfinite().all():
            raise StageFailed(f"the outside trainer's model has diverged: {name} in {folder} is not finite.")
    return model


def _holds_a_model(folder: Path) -> bool:
    has_config = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    return has_config and any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def _numbers(folder: Path) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", str(folder))]


def _config(folder: Path) -> dict[str, object]:
    config: dict[str, object] = json.loads((folder / "config.json").read_bytes())
    return config


@dataclass(frozen=True)
class Health:
    checksums: dict[str, int]
    loss_over_guessing: float | None


@dataclass(frozen=True)
class Probe:
    tokens: list[int]
    unscored: int
    """The number of leading tokens that are only context."""


def probes(job: OutsideJob, codec: PromptCodec, rollouts: list[Rollout]) -> list[Probe]:
    """Return the best of the first rollouts, or the prompts' text if the trainer grades by itself and leaves none."""
    best = best_of_first_step(rollouts)
    ids = list(dict.fromkeys(one.sample_id for one in best)) or read_ids(job.pool)[:_PROMPTS]
    prompts = {
        sample.id: codec.tokenizer.encode("\n".join(map(message_text, sample.messages)))[:_MOST_TOKENS]
        for sample in islice(stream_samples(job.samples, ids), _PROMPTS)
    }
    if not best:
        return [Probe(tokens, 1) for tokens in prompts.values()]
    replies = [codec.tokenizer.encode(one.text, add_special_tokens=False)[:_MOST_TOKENS] for one in best]
    contexts = [prompts[one.sample_id] for one in best]
    return [Probe(context + reply, max(1, len(context))) for context, reply in zip(contexts, replies, strict=True)]


@torch.no_grad()
def examine(model: Model, texts: list[Probe], vocabulary: int) -> Health:
    checksums = {}
    for name, weight in model.named_parameters():
        heartbeat.beat()
        checksums[name] = zlib.crc32(weight.detach().flatten().view(torch.uint8).numpy().data)
    logprobs: list[float] = []
    try:
        for probe in (probe for probe in texts if len(probe.tokens) > probe.unscored):
            heartbeat.beat()
            tokens = torch.tensor(probe.tokens)
            logits = model(input_ids=tokens[None]).logits[0, probe.unscored - 1 : -1].float()
            logprobs += logits.log_softmax(-1).gather(1, tokens[probe.unscored :, None]).flatten().tolist()
    except Exception as error:  # a model's own kernels may need a GPU, and that must not cost a finished training
        print(f"The model does not run on a CPU, so its loss is not measured: {error}")
        return Health(checksums, None)
    return Health(checksums, over_guessing(logprobs, vocabulary))
