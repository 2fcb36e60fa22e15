"""Stock GRPOTrainer as filterloop's train stage. It takes every option of GRPOConfig, and those of LoRA.

Copy it and grpo_trainer.yaml. Tools, environments and more reward functions are arguments of GRPOTrainer below.
"""

import json
from pathlib import Path
from typing import Any

from datasets import Dataset, Image, List
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, ModelConfig, TrlParser, get_peft_config

from filterloop.api.outside import Round

WHOLE = "whole"


def read_pool(file: Path) -> Dataset:
    """Only what GRPOTrainer needs. `Round.reward` finds a sample's other columns by its id."""
    with file.open() as lines:
        rows = [
            {name: row[name] for name in ("id", "prompt", "images") if name in row} for row in map(json.loads, lines)
        ]
    pool = Dataset.from_list(rows)
    return pool.cast_column("images", List(Image())) if "images" in pool.column_names else pool


def last_whole_checkpoint(output: Path) -> Path | None:
    """The Trainer would also resume from one that a kill has cut short."""
    folders = [mark.parent for mark in output.glob(f"checkpoint-*/{WHOLE}")]
    return max(folders, key=lambda folder: int(folder.name.partition("-")[2]), default=None)


class Telling(TrainerCallback):
    def __init__(self, this_round: Round) -> None:
        self.this_round = this_round

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **others: Any) -> None:
        if state.is_world_process_zero:
            self.this_round.report(state.global_step, state.max_steps, logs)

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        args.distributed_state.wait_for_everyone()
        # Resumed from its last step, the Trainer would take one more.
        if state.is_world_process_zero and state.global_step < state.max_steps:
            Path(args.output_dir, f"checkpoint-{state.global_step}", WHOLE).touch()


def main() -> None:
    parser = TrlParser((GRPOConfig, ModelConfig))
    parser.add_argument("--pool", type=Path, required=True)
    settings, model, own = parser.parse_args_and_config()
    settings.model_init_kwargs = {"dtype": model.dtype} | (settings.model_init_kwargs or {})
    with Round() as this_round:
        trainer = GRPOTrainer(
            model.model_name_or_path,
            reward_funcs=[this_round.reward],
            args=settings,
            train_dataset=read_pool(own.pool),
            peft_config=get_peft_config(model),
            callbacks=[Telling(this_round)],
        )
        checkpoint = last_whole_checkpoint(Path(settings.output_dir))
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        trainer.save_model()


if __name__ == "__main__":
    main()
