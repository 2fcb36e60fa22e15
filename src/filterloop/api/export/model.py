"""Exporting a run's best model."""

import shutil
import uuid
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from filterloop.api.export.card import model_card
from filterloop.api.export.upload import HubRepo, shareable_files
from filterloop.config.schema import Config
from filterloop.errors import BadInput
from filterloop.files import replacing_folder, write_text
from filterloop.launch.local.launcher import LocalLauncher
from filterloop.launch.protocol import Resources
from filterloop.launch.workers import Worker
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import JobFolder, MergeJob
from filterloop.records.summary import RunSummary
from filterloop.store.gc.freed import require_weights
from filterloop.store.home import Home
from filterloop.store.model_copies import add_tokenizer, copy_model, is_from_the_hub, name_base, set_chat_template
from filterloop.store.verification import checkpoint_in, require_same_model

_PROMPT_SETTINGS = {"system", "template", "chat", "chat_template_args", "stop"}


@dataclass(frozen=True)
class ModelOptions:
    merge: bool = False
    dtype: str | None = None
    repo: HubRepo | None = None


@dataclass(frozen=True)
class ExportedModel:
    path: str
    round: int | None
    """The round that trained the model, or None for the starting model."""
    validation: float | None
    base: str | None
    """The base model, if the export is an adapter."""
    notes: list[str]
    url: str | None
    """The address on the Hub, if it was uploaded."""


def best_checkpoint(home: Home, summary: RunSummary, out: Path, options: ModelOptions) -> Checkpoint:
    """Raise BadInput if the best model is gone or has changed, or if `out` already holds a model."""
    if not summary.best:
        raise BadInput(f"Run {summary.run} has no best model yet.")
    folder = Path(summary.best.path)
    checkpoint = checkpoint_in(folder, summary)
    require_weights(checkpoint)
    for needed in {checkpoint.model, folder}:
        if not (any(needed.glob("*.safetensors")) or any(needed.glob("*.bin"))):
            raise BadInput(f"The best model of run {summary.run} needs the weights in {needed}, which are gone.")
    if taken := [path for path in (out / "model", out / "base") if path.exists() or path.is_symlink()]:
        raise BadInput(f"{taken[0]} is there already. Remove it, name another --out, or add --only pool.")
    if options.repo and checkpoint.adapter and not (options.merge or is_from_the_hub(checkpoint.model)):
        raise BadInput(
            "--push-to-hub: the adapter's base model is not on the Hub, so nobody could load it. Add --merge."
        )
    if options.repo:
        options.repo.require_usable()
    require_same_model(home, summary, checkpoint)
    return checkpoint


def export_model(
    home: Home, summary: RunSummary, config: Config, best: Checkpoint, out: Path, options: ModelOptions
) -> ExportedModel:
    base = url = None
    is_adapter, of_the_upload = bool(best.adapter) and not options.merge, list[str]()
    assert summary.best
    with replacing_folder(out / "model") as target:
        rewrites = options.dtype or (best.adapter and options.merge)
        if is_adapter or not rewrites:
            copy_model(best.folder, target)
        if rewrites:
            _rewrite_weights(home, config, best, target, options)
        for folder in filter(Path.is_dir, (best.folder, best.model, *map(Path, summary.starting_model[:1]))):
            if (folder / "tokenizer_config.json").exists():
                add_tokenizer(folder, target)
        if config.prompt.chat_template:
            set_chat_template(target, config.prompt.chat_template)
        if is_adapter:
            base = name_base(target, _outside_the_store(home, best.model, out / "base"))
        # A failed upload then leaves no folder behind, which would stand in the way of the same command.
        if repo := options.repo:
            write_text(target / "README.md", model_card(repo.name, summary, config, best.model, is_adapter=is_adapter))
            url, of_the_upload = _upload(repo, target, [home.folder, out, Path.cwd()], config)
    notes = [f"It is a LoRA adapter, and needs {base}. --merge gives one whole model."] if base else []
    if doubt := summary.best.doubt:
        notes.append(f"Warning: this is a model {doubt}. `filterloop status {summary.run}` says why.")
    if framing := sorted(config.prompt.model_dump(include=_PROMPT_SETTINGS, exclude_defaults=True)):
        notes.append(f"Prompt it as the run did, with its {', '.join(f'prompt.{name}' for name in framing)}.")
    if config.has_episodes:
        notes.append(
            f"It was trained with {', '.join(filter(None, [*config.tools, config.environment]))}, and expects them."
        )
    return ExportedModel(
        str(out / "model"), summary.best.round, summary.best.validation, base, notes + of_the_upload, url
    )


def _upload(repo: HubRepo, folder: Path, local: list[Path], config: Config) -> tuple[str, list[str]]:
    """Return the model's address, and notes."""
    files, others = shareable_files(folder, local, with_code=config.trust_remote_code)
    url, is_private = repo.upload(folder, files)
    notes = [f"It is uploaded to {url}, which is {'private' if is_private else 'public'}."]
    if is_private and repo.public:
        notes.append("That repository was private before, and stays so. Its settings on the Hub can change that.")
    if others:
        notes.append(f"Not uploaded, since the model does not need them: {', '.join(file.name for file in others)}.")
    return url, notes


def _outside_the_store(home: Home, model: Path, copy: Path) -> Path:
    if not any(home.holds(home.through_links(path)) for path in (model, *model.iterdir())):
        return model
    with replacing_folder(copy) as target:
        copy_model(model, target)
    return copy


def _rewrite_weights(home: Home, config: Config, checkpoint: Checkpoint, target: Path, options: ModelOptions) -> None:
    """Merge or cast on this machine's CPU. Stall detection is off, since loading and saving report no progress."""
    patient = config.model_copy(update={"recovery": config.recovery.model_copy(update={"stall_minutes": None})})
    job = MergeJob(config=patient, checkpoint=checkpoint, output=target, merges=options.merge, dtype=options.dtype)
    folder = JobFolder(home.subfolder("logs") / f"merge-{uuid.uuid4().hex[:8]}")
    resources = Resources(config.train.python, stage=config.compute.of_stage("intake"))
    with closing(LocalLauncher(home.subfolder("links"))) as launcher:
        Worker("Rewriting the weights", job, folder, resources, launcher).wait()
    # safetensors makes files that only their owner can read, unlike the rest of an export.
    for file in target.glob("*.safetensors"):
        shutil.copymode(next(target.glob("*config.json")), file)
