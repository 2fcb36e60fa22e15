"""Settings of the task: its data, prompts, images and videos, and rewards."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from filterloop.config.section import (
    HELD_OUT,
    MODEL,
    PATH,
    SOURCES,
    UNKEYED,
    USER_CODE,
    Section,
)
from filterloop.errors import BadInput, did_you_mean

GENERATED = "generated:"
GYM = "reasoning-gym:"
GYM_REWARD = "reasoning_gym"
MODEL_REWARD = "model"
ENVIRONMENT_REWARD = "environment"
PYTHON_TOOL = "python"
AUTO = "auto"
"""As a validation set, this holds samples out if there are enough."""
HELD_OUT_AS_TEXT = re.compile(r"[0-9]+|0?\.[0-9]+")
PLACEHOLDER = re.compile(r"\{(prompt|row\.[^{}]+)\}")

_URL = re.compile(r"(\w+::)*[a-z][\w+.-]*://", re.IGNORECASE)
_MAY_HOLD_A_SECRET = re.compile(r"://[^@]*:[^/@]*@|https?://[^/]*@|\?", re.IGNORECASE)

Sources = list[str]
HeldOut = int | float
ValidationSet = Sources | HeldOut | Literal["auto"]
Role = Literal[
    "prompt",
    "answer",
    "context",
    "input",
    "options",
    "system",
    "tools",
    "id",
    "source",
    "image",
    "video",
    "video_start",
    "video_end",
    "duration",
    "prior_score",
]
_PIXELS_PER_TOKEN = 28 * 28
Block = TypeVar("Block", bound=Section)
TO_BE_TRAINED = "align:"
"""This prefix marks the name of a model that a later stage makes."""


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def is_generated(source: str) -> bool:
    """Whether a source's rows are made on the spot, and not read from files."""
    return source.startswith((GENERATED, GYM))


def is_url(source: str) -> bool:
    return bool(_URL.match(source))


def folder_and_split(source: str) -> tuple[Path, str | None] | None:
    """Parse `FOLDER` or `FOLDER#SPLIT`. A file or folder with `#` in its name is not split."""
    if os.path.isdir(source):  # noqa: PTH112 (Path raises for a name that is too long)
        return Path(source), None
    folder, _, split = source.rpartition("#")
    is_a_split = split and "/" not in split and os.path.isdir(folder) and not os.path.exists(source)  # noqa: PTH110, PTH112
    return (Path(folder), split) if is_a_split else None


def may_hold_a_secret(source: str) -> bool:
    return is_url(source) and bool(_MAY_HOLD_A_SECRET.search(source))


def as_files(value: object) -> Sources:
    files = as_list(value)
    if not isinstance(files, list) or not files or not all(isinstance(file, str) and file for file in files):
        raise ValueError("give a file or a list of files")
    if any(map(may_hold_a_secret, files)):
        raise ValueError(
            "a URL is stored with the run, so it may have no login or query; set credentials in the environment"
        )
    return files


def as_optional_files(value: object) -> Sources:
    return [] if value == [] else as_files(value)


def set_label(split: str, name: str) -> str:
    return f"{split}/{name}"


def as_files_or_held_out(value: object) -> Sources | HeldOut | None:
    if isinstance(value, str) and HELD_OUT_AS_TEXT.fullmatch(value):
        value = int(value) if value.isdigit() else float(value)
    if value is None or (type(value) is int and value > 0) or (type(value) is float and 0 < value < 1):
        return value
    if isinstance(value, int | float):
        raise ValueError("to hold samples out of data.train, give a whole number above 0 or a share between 0 and 1")
    return as_files(value)


def _named_sets(value: object) -> object:
    sets = value if isinstance(value, dict) else {"validation": value}
    return {
        str(name): spec if spec == AUTO else as_files_or_held_out(spec)
        for name, spec in sets.items()
        if spec is not None
    }


class DataConfig(Section):
    train: Annotated[Sources, BeforeValidator(as_optional_files), UNKEYED, SOURCES] = Field([])
    """A file, folder, pattern, URL, `hf://datasets/…`, `reasoning-gym:TASK:N` or `generated:timeline:N`; or a list."""
    validation: Annotated[dict[str, ValidationSet], BeforeValidator(_named_sets), UNKEYED, HELD_OUT] = Field({})
    """As `train`; a count or share to hold out of `train`; or a mapping from set names to either. `auto` holds out a
    tenth, up to 500, of 200 samples or more. Null: no validation."""
    test: Annotated[Sources | HeldOut | None, BeforeValidator(as_files_or_held_out), UNKEYED, HELD_OUT] = None
    """As `train`, or a count or share to hold out of it. Only the test stage reads it."""
    limit: PositiveInt | None = None
    """Use at most this many samples of each split and validation set, counted from the top."""
    format: Annotated[str, UNKEYED, USER_CODE] = "auto"
    """`auto`, `chat`, `gsm8k`, `nextqa`, `time-r1`, `verl`, or your own function from a row to a chat row."""
    columns: dict[Role, Annotated[str, Field(min_length=1)] | None] = Field({})
    """Which column holds what, such as `{prompt: task, answer: result.value}`. `context: null` ignores a context."""
    media_root: Annotated[str | None, UNKEYED, PATH] = None
    """The folder at which the rows' media paths start. Unset: that of each data file."""
    already_cut: Literal["auto", True, False] = "auto"
    """Whether the file of a row with a crop holds just that part. `auto` tells by each file's length."""
    max_broken_share: Annotated[float, Field(ge=0, le=1)] = 0.05
    """A run refuses to start when the media of more than this share of a set's rows are missing or unreadable."""
    url_hosts: Annotated[list[str], BeforeValidator(as_list)] = Field([])
    """The hosts from which media named by URL may be fetched; `*` is any."""

    def sources(self) -> list[tuple[str, str]]:
        """Return a (split, source) pair for each file or generated set."""
        specs = [("train", self.train), ("test", self.test), *(("validation", s) for s in self.validation.values())]
        return [(split, source) for split, spec in specs if isinstance(spec, list) for source in spec]

    def held_out_sizes(self) -> dict[str, HeldOut | str]:
        """Return the size of each set that is held out of the training files, by its `set_label`."""
        specs = {set_label("validation", name): spec for name, spec in self.validation.items()}
        named = {set_label("test", "test"): self.test, **specs}
        return {label: spec for label, spec in named.items() if spec and not isinstance(spec, list)}

    def media_folders(self) -> list[Path]:
        """Return the folder at which the rows' media paths start, for each of `sources`."""
        folders = (folder_and_split(source) or (Path(source).parent,) for _, source in self.sources())
        return [Path(self.media_root or folder) for folder, *_ in folders]


class PromptConfig(Section):
    system: str | None = None
    """The system message, for samples that have none of their own."""
    template: str = "{prompt}"
    """Rewrites the last user message, `{prompt}`. `{row.NAME}` and `{row.NAME[0]}` read columns. Other braces stay."""
    chat: Literal["auto", True, False] = "auto"
    """Apply the model's chat template. `auto` does where there is one; otherwise messages are joined as plain text."""
    chat_template: str | None = None
    """Jinja text to use in place of the model's chat template."""
    chat_template_args: dict[str, Any] = Field({})
    """Passed to the chat template, such as `enable_thinking: false`."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)] = Field([])
    """Strings that end a completion. The string stays in the text."""
    max_tokens: PositiveInt | None = None
    """Longer prompts are set aside, as are those that leave the model no room for a completion. Media tokens count."""
    truncation: Literal["left", "right", "middle", "error"] | None = None
    """Instead of setting a longer prompt aside, cut its `left`, `right` or `middle`, or stop with an `error`."""
    max_completion_tokens: PositiveInt = 256
    """Completions are cut off at this length. In an episode it counts all turns, and what tools answer. By default
    1,024, or 4,096 with tools or a reasoning model, if the model's context has room."""

    @field_validator("template")
    @classmethod
    def _uses_the_sample(cls, template: str) -> str:
        if not PLACEHOLDER.search(template):
            raise ValueError("it holds neither {prompt} nor {row.NAME}, so every sample would get the same prompt")
        return template

    @model_validator(mode="after")
    def _has_a_length_to_cut_to(self) -> Self:
        if self.truncation and not self.max_tokens:
            raise ValueError("truncation needs max_tokens")
        return self


class MediaConfig(Section):
    fps: PositiveFloat | None = None
    """Frames taken from each second of a video. Unset: 2 for Qwen, and the processor's own for SmolVLM2."""
    min_frames: PositiveInt = 4
    """The fewest frames to take, if the video has that many."""
    max_frames: PositiveInt | None = None
    """The most frames to take. Unset: 768 for Qwen, and the processor's own for SmolVLM2."""
    video_pixels: PositiveInt = 3584 * _PIXELS_PER_TOKEN
    """Qwen: what a video's frames share. Two frames make one set of tokens, and count once."""
    min_frame_pixels: PositiveInt = 16 * _PIXELS_PER_TOKEN
    """Qwen: smaller frames are enlarged, even beyond `video_pixels`."""
    max_frame_pixels: PositiveInt = 768 * _PIXELS_PER_TOKEN
    """Qwen: larger frames are shrunk."""
    min_image_pixels: PositiveInt | None = None
    """Qwen: smaller images are enlarged. Unset: the processor's own."""
    max_image_pixels: PositiveInt | None = None
    """Larger images are shrunk; for SmolVLM2, to a square of whole tiles that is no larger. Unset: the processor's."""
    cache_gb: Annotated[NonNegativeFloat, UNKEYED] = 20.0
    """Decoded frames and a frozen tower's features are kept on disk up to this size. The longest unused go first."""

    @model_validator(mode="after")
    def _bounds_are_ordered(self) -> Self:
        for name in ("frame_pixels", "image_pixels"):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if low and high and low > high:
                raise ValueError(f"min_{name} ({low}) is above max_{name} ({high})")
        return self


class RewardPart(Section):
    name: Annotated[str, UNKEYED, USER_CODE]
    """A [built-in reward](rewards.md#built-in-rewards), such as `math`, `code` or `judge`, or your own function."""
    model: Annotated[str | None, Field(min_length=1), UNKEYED, MODEL] = None
    """In place of `name`: a [reward model](rewards.md#a-reward-model)'s folder, or `OWNER/NAME[@REVISION]`."""
    weight: float = 1.0
    """Its weight in the reward, and in the task score."""
    shaping: bool | None = None
    """True if it steers training but says nothing of difficulty. Unset: true for `format` only."""
    score_only: bool = False
    """True if it counts for difficulty and validation, but is not trained on."""
    sources: Annotated[list[str], BeforeValidator(as_list)] = Field([])
    """It grades only rows with one of these as their `data_source` or `source`. Empty: all rows."""
    range: tuple[float, float] = (0.0, 1.0)
    """The lowest and highest value of a task reward, which become the scores 0 and 1."""
    options: dict[str, Any] = Field({})
    """Keyword arguments for the function, such as a built-in's `mode`."""
    files: Annotated[list[str], BeforeValidator(as_list), UNKEYED, PATH] = Field([])
    """Files that your function reads. Editing one recomputes what was graded with it."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        if isinstance(value, dict) and value.get("model") is not None:
            return {"name": MODEL_REWARD} | value
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_a_function_or_a_model(self) -> Self:
        if (self.name == MODEL_REWARD) != bool(self.model):
            raise ValueError("give a function's name or a model, as in {model: FOLDER}, each in a part of its own")
        if self.model and self.range != (0, 1):
            raise ValueError("a model has no range; its options center and scale turn its values into scores")
        return self

    @model_validator(mode="after")
    def _range_is_ordered(self) -> Self:
        if self.range[0] >= self.range[1]:
            raise ValueError("range must be [lowest, highest]")
        return self

    def grades(self, source: str | None) -> bool:
        return not self.sources or source in self.sources


class ModelOptions(Section):
    center: float | None = None
    scale: PositiveFloat | None = None
    device: Literal["auto", "cpu"] = "auto"
    prompt: dict[str, Any] = Field({})


def model_options(part: RewardPart) -> ModelOptions:
    return _validated(ModelOptions, part.options, "options")


def service_options(kind: type[Block], part: RewardPart) -> Block:
    """Return the options of a built-in reward, or raise BadInput."""
    return _validated(kind, part.options, "options", part.name)


def model_prompt(part: RewardPart, policy: PromptConfig) -> PromptConfig:
    """Return a reward model's prompt settings. It is asked what the policy was asked, in its own chat template."""
    cut = ("max_tokens", "truncation") if policy.truncation not in (None, "error") else ()
    shared = policy.model_dump(include={"system", "template", "chat_template_args", *cut})
    return _validated(PromptConfig, shared | model_options(part).prompt, "options.prompt")


def _validated(kind: type[Block], values: dict[str, Any], key: str, owner: str = "a model") -> Block:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        names, cause = list(map(str, problem["loc"][:1])), problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            cause = f"{owner} has no such option. {did_you_mean(names[0], kind.model_fields)}"
        elif problem["type"] == "missing":
            cause = f"{owner} needs this option."
        raise BadInput(f"{'.'.join(['reward', key, *names])}: {cause}") from None


class EpisodesConfig(Section):
    timeout_seconds: PositiveFloat = 60.0
    """A tool or an environment that takes longer over one call is killed, and the group is left ungraded."""
    concurrency: Annotated[PositiveInt, UNKEYED] = 64
    """The most tool calls, or episodes with an environment, that a worker has under way. Each has its own process."""


class GradingConfig(Section):
    timeout_seconds: PositiveFloat = 60.0
    """A reward function that takes longer over one call is killed, and the rollout is left ungraded."""
    max_failed_share: Annotated[float, Field(ge=0, le=1), UNKEYED] = 0.5
    """A stage fails when more than this share of its rollouts cannot be graded."""
    concurrency: Annotated[PositiveInt, UNKEYED] = 1
    """The most calls of reward functions that a worker has under way at once, each in a process of its own."""
