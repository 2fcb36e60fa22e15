"""What the sampler saves inside stock GRPOTrainer: python benchmarks/inside_trl.py [--json]

The model and the sorting task are those of curriculum.py, as a GPT-2. It is trained with and without `steer`, for the
same number of steps, at the rate that is best for plain TRL on another seed. TRL trains on all that it generates.
"""

import argparse
import json
import random
import tempfile
import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from filterloop.api.trl import steer
from filterloop.kernels.stats import paired_interval
from filterloop.privacy import turn_off_usage_reports
from toy.model import ALPHABET, PAD, encode
from toy.savings import savings_by_draw, with_interval
from toy.tasks import TASKS
from toy.trials import Result

_TASK = TASKS["sorting"]
_SEEDS, _TUNING_SEED, _FIRST_RATE = range(5), 100, 2e-4
_STEPS, _STEPS_BETWEEN_TESTS, _PROMPTS, _GROUP_SIZE = 320, 40, 16, 8
_POOL, _TEST, _LONGEST_ANSWER = 20_000, 1000, 17


def _problems(name: str, count: int, falloff: float) -> list[dict[str, Any]]:
    """Prompts are padded to one width, so their length is a column. curriculum.py's sampler knows it too."""
    pairs = _TASK.problems(random.Random(name), count, falloff)
    return [
        {"prompt": prompt, "answer": answer.strip("_$"), "length": len(prompt.lstrip("_"))} for prompt, answer in pairs
    ]


@cache
def _tokenizer() -> PreTrainedTokenizerFast:
    characters = Tokenizer(models.BPE({character: place for place, character in enumerate(ALPHABET)}, []))
    characters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="$", pad_token=" ", padding_side="left")


def _new_model() -> GPT2LMHeadModel:
    shape = {"n_embd": 64, "n_inner": 128, "n_layer": 2, "n_head": 4, "n_positions": 48, "initializer_range": 0.1}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": ALPHABET.index(" "), "tie_word_embeddings": False}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=len(ALPHABET), **shape, **tokens, **no_dropout))


@cache
def _warm_start(seed: int) -> dict[str, torch.Tensor]:
    torch.manual_seed(seed)
    model, steps = _new_model(), _TASK.warm_start_steps
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    for step in range(steps):
        rows = _problems(f"warm start {seed} {step}", 32, _TASK.warm_start_falloff)
        tokens = encode([row["prompt"] + f"{row['answer']}$".ljust(_LONGEST_ANSWER, "_") for row in rows])
        is_given = (tokens == PAD) | (torch.arange(tokens.shape[1]) < len(rows[0]["prompt"]))
        model(tokens, labels=tokens.masked_fill(is_given, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.state_dict()


def run(seed: int, rate: float, *, is_steered: bool) -> Result:
    (model := _new_model()).load_state_dict(_warm_start(seed))
    test, tokenizer = _problems(f"test {seed}", _TEST, _TASK.pool_falloff), _tokenizer()
    held_out = {row["prompt"] for row in test}
    pool = [row for row in _problems(f"pool {seed}", _POOL, _TASK.pool_falloff) if row["prompt"] not in held_out]
    scores, tokens, lengths, mixed = [], [], [], []

    def is_sorted(completions: list[str], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        rewards = np.equal(completions, answer).astype(float)
        lengths.extend(map(len, completion_ids))
        mixed.extend(np.ptp(rewards.reshape(-1, _GROUP_SIZE), 1) > 0)
        return list(rewards)

    def measure() -> None:
        batch = tokenizer([row["prompt"] for row in test], padding=True, return_tensors="pt")
        made = model.generate(**batch, max_new_tokens=_LONGEST_ANSWER, do_sample=False, use_cache=True)
        replies = tokenizer.batch_decode(made[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
        scores.append(float(np.equal(replies, [row["answer"] for row in test]).mean()))
        tokens.append(sum(lengths))

    class Tests(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            if state.global_step % _STEPS_BETWEEN_TESTS == 0:
                measure()

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            per_device_train_batch_size=_PROMPTS * _GROUP_SIZE,
            num_generations=_GROUP_SIZE,
            max_completion_length=_LONGEST_ANSWER,
            max_steps=_STEPS,
            learning_rate=rate,
            lr_scheduler_type="constant",
            gradient_checkpointing=False,
            seed=seed,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(model, is_sorted, config, Dataset.from_list(pool), None, tokenizer, callbacks=[Tests()])
        trainer.remove_callback(PrinterCallback)
        if is_steered:
            steer(trainer)
        measure()
        trainer.train()
    return Result(scores, tokens, tokens, float(np.mean(mixed)))


def best_rate_for_plain_trl() -> float:
    """Halve and double the rate until neither neighbour is better."""
    score = cache(lambda rate: np.mean(run(_TUNING_SEED, rate, is_steered=False).scores))
    rate = _FIRST_RATE
    while (best := max((rate, rate / 2, rate * 2), key=score)) != rate:
        rate = best
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    turn_off_usage_reports()
    warnings.simplefilter("ignore")
    rate = best_rate_for_plain_trl()
    arms = {name: [run(seed, rate, is_steered=name == "steered") for seed in _SEEDS] for name in ("plain", "steered")}
    ends = {name: np.array([result.scores[-1] for result in results]) for name, results in arms.items()}
    found = {
        "learning_rate": rate,
        "start": np.mean([result.scores[0] for result in arms["plain"]]),
        "end": {name: scores.mean() for name, scores in ends.items()},
        "end_difference": paired_interval(ends["steered"] - ends["plain"]),
        "mixed_groups": {name: np.mean([one.teaching_share for one in results]) for name, results in arms.items()},
        "tokens": {name: np.mean([one.generated[-1] for one in results]) for name, results in arms.items()},
        "saving": with_interval(savings_by_draw(arms["steered"], arms["plain"], "tokens")),
    }
    print(json.dumps(found, indent=None if options.json else 1))


if __name__ == "__main__":
    main()
