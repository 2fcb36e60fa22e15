"""The curriculum inside a stock GRPOTrainer, through its public attributes and a callback."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object
from datasets import Dataset
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from filterloop.api.curriculum import Curriculum
from filterloop.errors import BadInput, did_you_mean

_INDEX = "curriculum_index"
"""The column by which a reward's call says which samples it grades."""
_BULKY_FEATURES = {"Image", "Video", "Audio", "Pdf", "List", "LargeList", "Sequence", "list"}
"""The types of columns that give no feature. They are told by name, since the versions of datasets differ in them."""


def steer(trainer: Any, reward: str | None = None, **options: Any) -> Curriculum:
    """Let a curriculum choose this GRPOTrainer's prompts. Call it before `train`, in every process.

    It follows the weighted sum of the reward functions, or only the one named `reward`. `options` are Curriculum's.
    """
    dataset, arguments = trainer.train_dataset, trainer.args
    if isinstance(dataset, _SteeredDataset):
        raise BadInput("This trainer is steered already.")
    if not isinstance(dataset, Dataset):
        raise BadInput("A curriculum draws rows by index, so train_dataset must be a Dataset, and cannot be a stream.")
    if arguments.accelerator_config.dispatch_batches:
        raise BadInput("Turn off accelerator_config's dispatch_batches: every process must read its own rows.")
    weights = _weights_of_functions(trainer, reward)
    curriculum = Curriculum(_plain_rows(dataset), trainer.num_generations, **{"seed": arguments.seed} | options)
    prompts = arguments.generation_batch_size // trainer.num_generations
    trainer.train_dataset = steered = _SteeredDataset(dataset, curriculum, prompts, weights)
    trainer.reward_funcs = [
        steered.watching(function, place) if place in weights else function
        for place, function in enumerate(trainer.reward_funcs)
    ]
    # Each of these would silently undo the steering: by mixing batches, reading in a copy, or losing our column.
    trainer.shuffle_dataset = arguments.shuffle_dataset = arguments.remove_unused_columns = False
    arguments.dataloader_num_workers, arguments.dataloader_prefetch_factor = 0, None
    arguments.dataloader_persistent_workers = False
    trainer.add_callback(CurriculumCallback())
    return curriculum


def _plain_rows(dataset: Dataset) -> Dataset | int:
    """Return rows that can be read without decoding media or running the user's transform, or else their number."""
    types = {name: type(feature).__name__ for name, feature in dataset.features.items()}
    names = [name for name in types if name == "prompt" or types[name] not in _BULKY_FEATURES]
    return dataset.with_format(None).select_columns(names) if names else len(dataset)


def _is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _weights_of_functions(trainer: Any, reward: str | None) -> dict[int, float]:
    """Return the weights of the rewards to follow, by their place. A reward model's scores differ in every group."""
    places = [place for place, one in enumerate(trainer.reward_funcs) if not isinstance(one, torch.nn.Module)]
    names = [trainer.reward_func_names[place] for place in places]
    if not places:
        raise BadInput("A curriculum needs a reward function. A reward model's scores differ in every group.")
    if reward is None:
        return {place: float(trainer.reward_weights[place]) for place in places}
    if reward not in names:
        raise BadInput(f"No reward function is called {reward!r}. {did_you_mean(reward, names)}")
    return {places[names.index(reward)]: 1.0}


class _SteeredDataset:
    """Without shuffling, TRL reads one generation batch after another. Each gets rows that the curriculum chooses."""

    def __init__(self, dataset: Dataset, curriculum: Curriculum, prompts: int, weights: dict[int, float]) -> None:
        self.curriculum = curriculum
        self.batch: int | None = None
        """The number of the generation batch whose rows have been chosen."""
        self._dataset, self._prompts, self._weights = dataset, prompts, weights
        self._chosen: list[int] = []
        self._graded: defaultdict[int, list[tuple[int, float]]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index >= len(self):
            raise IndexError(index)
        batch, place = divmod(index, self._prompts)
        if batch != self.batch:
            # A group may span processes, and rounding could make them choose differently.
            self.batch, [self._chosen] = batch, broadcast_object_list([self.curriculum.choose(self._prompts)])
        return {**self._dataset[self._chosen[place]], _INDEX: self._chosen[place]}

    def watching(self, function: Callable[..., Any], place: int) -> Callable[..., Any]:
        def note(indices: list[int] | None, rewards: Sequence[Any], columns: dict[str, Any]) -> Sequence[Any]:
            # Evaluation's rows have no index. The trainer itself refuses a wrong number of rewards.
            if indices is not None:
                self._graded[place] += zip(
                    indices, (np.nan if one is None else float(one) for one in rewards), strict=False
                )
                # Earlier versions of TRL give rewards no log_metric.
                if place == min(self._weights) and "log_metric" in columns:
                    for name, value in self.curriculum.metrics().items():
                        columns["log_metric"](f"curriculum/{name}", value)
            return rewards

        def watched(**columns: Any) -> Sequence[Any]:
            return note(columns.pop(_INDEX, None), list(function(**columns)), columns)

        async def awaited(**columns: Any) -> Sequence[Any]:
            return note(columns.pop(_INDEX, None), list(await function(**columns)), columns)

        return awaited if _is_async(function) else watched

    def observe(self) -> None:
        """Give the curriculum what all processes have graded since the last time. All must call it together."""
        if not self._graded:
            return
        indices = [index for index, _ in self._graded[min(self._weights)]]
        parts = np.array([[weight * one for _, one in self._graded[place]] for place, weight in self._weights.items()])
        totals = np.where(np.isnan(parts).all(0), np.nan, np.nansum(parts, 0))
        self._graded.clear()
        self.curriculum.observe(*zip(*gather_object([*zip(indices, totals.tolist(), strict=True)]), strict=True))


class CurriculumCallback(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Keeps the curriculum in trainer_state.json. The trainer may build a callback anew, so it takes no arguments."""

    _steered: _SteeredDataset | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._steered = others["train_dataloader"].dataset
        if not isinstance(self._steered, _SteeredDataset):
            raise BadInput("train_dataset was replaced after `steer`. Replace it before.")
        # A checkpoint from before the trainer was steered has no entry.
        if saved := state.stateful_callbacks.setdefault(type(self).__name__, {}).get("curriculum"):
            self._steered.curriculum.load_state_dict(saved)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        assert self._steered
        self._steered.batch = None

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        assert self._steered
        self._steered.observe()

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}, "curriculum": self._steered and self._steered.curriculum.state_dict()}
