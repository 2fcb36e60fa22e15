"""Named tensors in safetensors files: whole in one file, or in shards with a file for each rank."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from filterloop import heartbeat
from filterloop.errors import StageFailed
from filterloop.files import replacing
from filterloop.records.stored import FORMAT_VERSION
from filterloop.training.distributed.protocol import Shard

_PLACES = "filterloop.shards"
"""The metadata that gives the start and the whole shape of each tensor that is not whole."""


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    save_shards({name: Shard.whole(tensor) for name, tensor in tensors.items()}, path)


def save_shards(shards: Mapping[str, Shard], path: Path) -> None:
    held = {name: shard for name, shard in shards.items() if shard.values.numel()}
    places = {name: (start, shape) for name, (values, start, shape) in held.items() if values.shape != shape}
    tensors = {name: shard.values.detach().contiguous() for name, shard in held.items()}
    metadata = {"filterloop.format_version": str(FORMAT_VERSION)} | ({_PLACES: json.dumps(places)} if places else {})
    with replacing(path) as temporary:
        save_file(tensors, temporary, metadata)


def read_tensors(paths: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
    """Yield whole tensors, and one at a time, since every rank of a host reads them all."""
    with ExitStack() as files:
        holders: defaultdict[str, list[tuple[Any, Any]]] = defaultdict(list)
        for file in (files.enter_context(safe_open(path, "pt")) for path in paths):
            places = json.loads((file.metadata() or {}).get(_PLACES, "{}"))
            for name in file.offset_keys():
                holders[name].append((file, places.get(name)))
        for name, held in sorted(holders.items()):
            heartbeat.beat()
            file, place = held[0]
            shards = (Shard(file.get_tensor(name), *place) for file, place in held)
            yield name, _joined(name, list(shards)) if place else file.get_tensor(name)


def _joined(name: str, shards: list[Shard]) -> Tensor:
    flat = torch.cat([shard.values.flatten() for shard in sorted(shards, key=lambda shard: shard.start)])
    if len(flat) != math.prod(shape := shards[0].shape):
        raise StageFailed(f"The saved shards of {name} have {len(flat)} of its {math.prod(shape)} values.")
    return flat.view(shape)
