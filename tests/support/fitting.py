"""Taking in replies and fitting a model to them, through real workers."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from common import run_worker
from filterloop.config.align_defaults import pairs_data
from filterloop.config.loading import load_config
from filterloop.data import intake
from filterloop.launch.protocol import Resources
from filterloop.records.checkpoints import Checkpoint, FitFolder
from filterloop.records.intake import Splits
from filterloop.records.jobs import FitJob, IntakeJob, JobFolder, Replies, Runtime

FEW_PAIRS = ("align.preferences=generated:word-lists:14", "align.held_out=4")


def align_config(*overrides):
    small = "{epochs: 2, batch_size: 4, learning_rate: 1e-3}"
    return load_config("demo-align", [*FEW_PAIRS, f"align.sft={small}", f"align.reward_model={small}", *overrides])


def take_in(folder, model, config, kind=None, pairs=None):
    """Without a kind, as the loop does."""
    config = config.model_copy(update={"data": pairs_data(config)}) if kind == "pairs" else config
    replies = kind and Replies(kind=kind, setting="align.preferences", max_tokens=config.align.max_tokens)
    output = folder / (kind or "samples")
    job = IntakeJob(config=config, tokenizer=model, output=output, replies=replies, pairs=pairs and pairs.folder)
    intake.run(job, JobFolder(folder))
    return Splits(output)


def fit_job(folder, model, objective, config, pairs, dtype="float32"):
    train = getattr(config.align, objective).as_train(config.train)
    return FitJob(
        sft=config.align.sft,
        regularization=config.align.reward_model.regularization,
        trainer=config.align.trainer,
        objective=objective,
        config=config.model_copy(update={"train": train, "data": pairs_data(config)}),
        runtime=Runtime(device="cpu", dtype=dtype, engine="transformers"),
        checkpoint=Checkpoint(model=model),
        checkpoint_digest="digest",
        tokenizer=model,
        longest_prompt_tokens=pairs.report.longest_prompt_tokens,
        media=pairs.media_access(folder / "cache"),
        round=0,
        reference=Checkpoint(model=model),
        samples=pairs.file("train"),
        pool=pairs.file("train"),
        held_out=pairs.file("test"),
        output=folder / "output",
        resume_points=folder / "resume",
    )


def fit(job, launcher, processes=1):
    """The output, and the metrics of each step."""
    return FitFolder(job.output), run_worker(job, job.output.parent, Resources(processes=processes), launcher)


def as_tokens(model, sample, reply):
    """The prompt's length, and all tokens, written out as the tiny model's template has them."""
    tokenizer, prompt = AutoTokenizer.from_pretrained(model), f"user: {sample.prompt}\nassistant:"
    whole = f"{prompt} {sample.columns[reply]}\n<|end|>"
    return len(tokenizer.encode(prompt)), torch.tensor([tokenizer.encode(whole)])


@torch.no_grad()
def mean_cross_entropy(folder, samples, replies):
    model, losses = AutoModelForCausalLM.from_pretrained(folder), []
    for length, tokens in (as_tokens(folder, sample, reply) for sample in samples for reply in replies):
        logits = model(tokens).logits[0, length - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, tokens[0, length:], reduction="none").tolist()
    return sum(losses) / len(losses)
