"""TRL's SFTTrainer and RewardTrainer, given our tokens, our order of steps and our Adam."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PrinterCallback, TrainerCallback
from trl import RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from filterloop import heartbeat
from filterloop.data.prompts.codec import PromptCodec
from filterloop.kernels.rl.losses import accuracy, mean_squares
from filterloop.models.loading import Model, autocast
from filterloop.models.shared_prompt import padded_inputs
from filterloop.models.towers import MediaInputs
from filterloop.records.jobs import FitJob
from filterloop.rollouts.micro_batches import MicroBatch
from filterloop.training.distributed.ddp import Ddp
from filterloop.training.distributed.protocol import set_learning_rate
from filterloop.training.loop import TrainingLoop
from filterloop.training.passes import Sums
from filterloop.training.supervised.batches import SupervisedSteps
from filterloop.training.trained_model import TrainedModel

# From these accelerate would conclude that it is one of several processes, or is to use a strategy of its own.
_LAUNCHERS_VARIABLES = ("ACCELERATE_", "LOCAL_RANK", "RANK", "WORLD_SIZE", "PMI_", "OMPI_", "MV2_", "MPI_")


class _InOurLoop:
    """A mixin for TRL's trainers. Each batch of the loader is a step, which is cut as our own trainer cuts it."""

    args: Any
    train_dataset: Dataset

    def follow(self, job: FitJob, steps: SupervisedSteps, codec: PromptCodec) -> None:
        self._job, self._steps, self._vision = job, steps, codec.vision

    def _prepare_dataset(self, dataset: Dataset, *others: object) -> Dataset:
        return dataset

    def get_train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train_dataset, batch_size=None)

    def training_step(self, model: Model, inputs: object, num_items_in_batch: object = None) -> Tensor:
        total = torch.zeros((), device=self.args.device)
        self._sums: list[Sums] = []
        for batch in self._steps.next_batches():
            self._weight = batch.examples[0].weight
            heartbeat.beat()
            total += super().training_step(model, self._inputs(batch))  # type: ignore[misc]
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        self._norm = self._steps.finite(float(torch.nn.utils.get_total_norm(gradients)))
        return total

    def note_step(self) -> None:
        self._steps.end(self._sums, self._norm)

    def _inputs(self, batch: MicroBatch) -> dict[str, Any]:
        raise NotImplementedError


class _Sft(_InOurLoop, SFTTrainer):  # type: ignore[misc]
    def _inputs(self, batch: MicroBatch) -> dict[str, Any]:
        media = MediaInputs(self._vision, batch.prompts(), self.args.device) if self._vision else None
        inputs, labels = padded_inputs(batch.token_groups(), self.args.device, media)
        return inputs | {"shift_labels": labels}

    def compute_loss(self, model: Model, inputs: dict[str, Any], **others: object) -> Tensor:
        with autocast(self._job.runtime):
            loss: Tensor = super().compute_loss(model, inputs, num_items_in_batch=round(1 / self._weight))
        self._sums.append({"loss": float(loss.detach())})
        return loss


class _Reward(_InOurLoop, RewardTrainer):  # type: ignore[misc]
    def _inputs(self, batch: MicroBatch) -> dict[str, Any]:
        """Put the chosen replies first, as RewardTrainer expects."""
        ordered = [*batch.examples[::2], *batch.examples[1::2]]
        # `padded_inputs` leaves out a completion's last token.
        return padded_inputs([(one.prompt, [[*one.trajectory.token_ids, 0]]) for one in ordered], self.args.device)[0]

    def compute_loss(self, model: Model, inputs: dict[str, Any], **others: object) -> Tensor:
        with autocast(self._job.runtime):
            ranking, outputs = super().compute_loss(model, inputs, return_outputs=True)
        chosen, rejected = outputs.logits[:, 0].chunk(2)
        # TRL's own penalty is on the sum of a pair's scores, and lets their difference grow without bound.
        penalty = self._job.regularization * mean_squares(chosen, rejected).mean()
        share = len(chosen) * self._weight
        loss: Tensor = share * (ranking + penalty)
        self._sums.append({"loss": float(loss.detach()), "accuracy": share * accuracy(chosen, rejected)})
        return loss


class _AfterEachStep(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: _InOurLoop, loop: TrainingLoop, adam: torch.optim.AdamW) -> None:
        self._trainer, self._loop, self._adam = trainer, loop, adam

    def on_pre_optimizer_step(self, *arguments: object, **others: object) -> None:
        set_learning_rate(self._adam, self._loop.learning_rate())

    def on_step_end(self, *arguments: object, **others: object) -> None:
        self._trainer.note_step()


def train_with_trl(job: FitJob, trained: TrainedModel, steps: SupervisedSteps, codec: PromptCodec) -> None:
    assert isinstance(trained.strategy, Ddp)
    for name in [name for name in os.environ if name.startswith(_LAUNCHERS_VARIABLES)]:
        del os.environ[name]
    common = {
        "output_dir": str(job.resume_points / "trl"),
        "num_train_epochs": 1,
        "max_grad_norm": job.config.train.max_grad_norm or 0,
        "use_cpu": job.runtime.device == "cpu",
        # The model is set up for these two already.
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "logging_steps": 100,
        "report_to": "none",
        "disable_tqdm": True,
    }
    is_sft = job.objective == "sft"
    arguments = SFTConfig(**common, router_aux_loss_coef=0.0) if is_sft else RewardConfig(**common)
    arguments._n_gpu = min(1, arguments.n_gpu)  # the job has one, whatever else is visible
    adam, tokenizer = trained.strategy.adam, copy.deepcopy(codec.tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
    with _keeping_its_configs(trained.model):
        trainer = (_Sft if is_sft else _Reward)(
            trained.model,
            arguments,
            train_dataset=Dataset.from_dict({"step": range(steps.left)}),
            processing_class=tokenizer,
            optimizers=(adam, torch.optim.lr_scheduler.ConstantLR(adam, factor=1.0)),
        )
        trainer.follow(job, steps, codec)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_AfterEachStep(trainer, steps.loop, adam))
        trainer.train()
    trained.model.eval()


@contextmanager
def _keeping_its_configs(model: Model) -> Iterator[None]:
    """TRL's trainers write their special tokens into the model's configs, and turn its cache off."""
    configs = filter(None, (model.config, model.config.get_text_config(), getattr(model, "generation_config", None)))
    before = [(config, dict(vars(config))) for config in configs]
    yield
    for config, settings in before:
        vars(config).clear()
        vars(config).update(settings)
