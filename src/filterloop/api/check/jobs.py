"""The workers that `filterloop check` runs, outside the cache."""

from pathlib import Path

from filterloop.config.loading import every_round
from filterloop.config.schema import Config
from filterloop.curriculum.adaptive.similarity import Similarity
from filterloop.data.io.sources import find_files
from filterloop.launch.placement import Placer
from filterloop.launch.workers import Worker
from filterloop.records.checkpoints import Checkpoint, TrialReport
from filterloop.records.intake import Splits
from filterloop.records.jobs import IntakeJob, Job, JobFolder, Replies, SimilarityJob, TinyModelJob, TrialJob
from filterloop.records.media import MediaAccess
from filterloop.runtime.reward_models import with_folders
from filterloop.store.home import Home
from filterloop.store.hub import TINY_MODELS, TINY_VIDEO_MODEL, find_model


def folder_for_scratch(config: Config) -> Path | None:
    """Other machines see the store, but not our temporary folder."""
    is_local = all(settings.compute.launcher == "local" for settings in every_round(config))
    return None if is_local else Home.locate().subfolder("links")


class ScratchJobs:
    def __init__(self, placer: Placer, scratch: Path) -> None:
        self._placer = placer
        self._scratch = scratch
        self._home = Home.locate()

    def starting_model(self, config: Config, *, weights: bool) -> Checkpoint:
        if config.model not in TINY_MODELS:
            return find_model(config, weights=weights)
        sees_video = config.model == TINY_VIDEO_MODEL
        name = "video-model" if sees_video else "model"
        job = TinyModelJob(output=self._scratch / name, sees_video=sees_video, recovery=config.recovery)
        if not job.output.exists():
            self._run_here("Building the model", job, f"build-{name}", config)
        return Checkpoint(model=job.output)

    def intake(self, start: Checkpoint, config: Config, replies: Replies | None, pairs: Splits | None) -> Splits:
        name = replies.setting if replies else "splits"
        job = IntakeJob(
            config=config,
            tokenizer=start.model,
            output=self._scratch / name,
            # The run then need not read and decode every video again.
            media=MediaAccess(cache=self._home.media_cache),
            files=find_files((source for _, source in config.data.sources()), self._home.downloads),
            replies=replies,
            pairs=pairs.folder if pairs else None,
        )
        self._run_here("Intake", job, f"{name}-intake", config)
        return Splits(job.output)

    def similarity(self, config: Config, splits: Splits) -> Similarity:
        job = SimilarityJob(config=config, samples=splits.file("train"), output=self._scratch / "similarity.parquet")
        self._run_here("Comparing the samples", job, "similarity", config)
        return Similarity.read(job.output)

    def trial(self, config: Config, start: Checkpoint, splits: Splits, ptx: Splits | None) -> TrialReport:
        """Where training would run."""
        folder, placement = JobFolder(self._scratch / "trial"), self._placer.training(config)
        job = TrialJob(
            config=config,
            runtime=placement.runtime,
            checkpoint=start,
            checkpoint_digest="trial",
            tokenizer=start.model,
            longest_prompt_tokens=splits.report.longest_prompt_tokens,
            media=splits.media_access(self._home.media_cache),
            round=0,
            reference=start,
            samples=splits.file("train"),
            pool=splits.first_pool,
            output=folder.folder / "report.json",
            ptx=ptx.folder if ptx else None,
        )
        print("Taking a few training steps.")
        launcher = self._placer.launchers.get(config.compute)
        Worker("The trial", with_folders(job), folder, placement.together(), launcher).wait(
            lambda event: print(event.message) if event.kind == "notice" else None
        )
        return TrialReport.read(job.output)

    def _run_here(self, title: str, job: Job, name: str, config: Config) -> None:
        Worker(title, with_folders(job), JobFolder(self._scratch / name), *self._placer.here(config)).wait()
