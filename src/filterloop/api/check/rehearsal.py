"""The executor of `check`. The intake stages run in a scratch folder, and no other stage runs."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from filterloop.config.align_defaults import pairs_data
from filterloop.config.loading import every_round
from filterloop.config.schema import Config
from filterloop.config.task import DataConfig
from filterloop.config.training import PTX_FILES
from filterloop.data.io.sources import find_files
from filterloop.flows.order import run_alignment, run_loop
from filterloop.launch.placement import Placer
from filterloop.launch.workers import Worker
from filterloop.records.checkpoints import Checkpoint, TrialReport
from filterloop.records.intake import Splits
from filterloop.records.jobs import IntakeJob, Job, JobFolder, Replies, SimilarityJob, TinyModelJob, TrialJob
from filterloop.records.media import MediaAccess
from filterloop.records.summary import RunSummary
from filterloop.runtime.executor import Executor, Unknown
from filterloop.runtime.request import Reruns
from filterloop.runtime.reward_models import with_folders
from filterloop.runtime.run import Run
from filterloop.runtime.stage import StageTask
from filterloop.runtime.state import Data
from filterloop.store.home import Home
from filterloop.store.hub import TINY_MODELS, TINY_VIDEO_MODEL, find_model
from filterloop.store.runs import RunRecord
from filterloop.tasks.replies import replies_of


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
        job = TinyModelJob(output=self._scratch / name, sees_video=sees_video, config=config)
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

    def similarity(self, config: Config, splits: Splits) -> Path:
        job = SimilarityJob(
            config=config,
            settings=config.filter.similar,
            samples=splits.file("train"),
            output=self._scratch / "similarity.parquet",
        )
        self._run_here("Comparing the samples", job, "similarity", config)
        return job.output

    def trial(self, config: Config, start: Checkpoint, splits: Splits, ptx: Splits | None) -> TrialReport:
        """Take a few training steps on the devices that training would use."""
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
        Worker("The trial", with_folders(job), folder, placement.as_one_job(), launcher).wait(
            lambda event: print(event.message) if event.kind == "notice" else None
        )
        return TrialReport.read(job.output)

    def _run_here(self, title: str, job: Job, name: str, config: Config) -> None:
        Worker(title, with_folders(job), JobFolder(self._scratch / name), *self._placer.here(config)).wait()


class Rehearsal(Executor):
    """The constructor goes through the flow, and keeps what each intake stage has made."""

    loop: Run
    """The run that the loop has, whose config holds every default that it has decided."""
    data: Data
    pairs: Splits | None = None
    examples: Splits | None = None
    """SFT's own examples, if it does not imitate the pairs."""

    def __init__(self, config: Config, placer: Placer, jobs: ScratchJobs, start: Checkpoint) -> None:
        self._jobs = jobs
        # SFT keeps the tokenizer, so the starting model stands for the one that SFT would make.
        self._start = start
        home = Home.locate()
        record = RunRecord(home, RunSummary(run="check", config="", started=""))
        run = Run(config, home, record, self, placer, Reruns({}), lambda message: None)
        (run_alignment if config.align else run_loop)(run, start)

    def stage(self, task: StageTask[..., Any], run: Run, /, *args: Any, **kwargs: Any) -> Any:
        config = run.config
        match task.name, task.subject:
            case "preferences", None:
                self.pairs = self._replies(config, pairs_data(config), "pairs", "align.preferences")
                return self.pairs
            case "examples", None:
                _, data, setting = args
                self.examples = self._replies(config, data, "examples", setting)
                return self.examples
            case "intake", None:
                splits = self._jobs.intake(self._start, config, None, self.pairs)
                self.loop, self.data = run, Data(splits, splits.report, self._start)
            case "examples", "ptx":
                ptx = self._replies(config, config.train.ppo.ptx.as_data(config.data), "examples", PTX_FILES)
                self.data = replace(self.data, ptx=ptx)
            case "intake", "similarity":
                self.data = replace(self.data, similarity=self._jobs.similarity(config, self.data.splits))
            case _:
                return Unknown(task.name)
        return self.data

    def _replies(self, config: Config, data: DataConfig, kind: Literal["pairs", "examples"], setting: str) -> Splits:
        replies = replies_of(config, kind, setting)
        return self._jobs.intake(self._start, config.model_copy(update={"data": data}), replies, self.pairs)
