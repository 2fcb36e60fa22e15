"""A GRPOTrainer script as a user has it: python steered_trl.py MODEL FOLDER KILL_AT_STEP. It resumes if it can."""

import json
import os
import signal
import sys
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from filterloop.api.trl import steer

LEVELS = ["solved", "open", "hopeless"]


def by_level(completion_ids, level, row, trainer_state, **others):
    if trainer_state.global_step == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
    with Path(sys.argv[2], f"graded-{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
        print(json.dumps({"step": trainer_state.global_step, "rows": row}), file=file)
    fixed = {"solved": 1.0, "hopeless": -1.0}
    return [fixed.get(name, (-1.0) ** sum(ids)) for name, ids in zip(level, completion_ids, strict=True)]


if __name__ == "__main__":
    rows = [{"prompt": "user: When?\nassistant:", "level": LEVELS[n % 3], "row": n} for n in range(90)]
    config = GRPOConfig(
        sys.argv[2],
        per_device_train_batch_size=20 // int(os.environ.get("WORLD_SIZE", 1)),
        num_generations=4,
        max_completion_length=2,
        max_steps=24,
        save_steps=10,
        logging_steps=1,
        dataloader_num_workers=2,
        restore_callback_states_from_checkpoint=True,
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    trainer = GRPOTrainer(sys.argv[1], by_level, config, Dataset.from_list(rows))
    steer(trainer)
    trainer.train(resume_from_checkpoint=any(Path(sys.argv[2]).glob("checkpoint-*")))
