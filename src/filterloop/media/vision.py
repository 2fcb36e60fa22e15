"""The interface of a family of vision-language models. Tokens follow from sizes, so a prompt needs no decoding."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Identity, Module
from transformers.video_utils import VideoMetadata

from filterloop.config.task import MediaConfig
from filterloop.kernels.arrays import Ints
from filterloop.media.budget import Budget
from filterloop.media.library import MediaLibrary
from filterloop.media.video import Pixels
from filterloop.records.media import Kind, Medium, PromptMedium, View
from filterloop.records.samples import Message


class Vision(ABC):
    budget: Budget
    media_tokens: set[int]
    """The tokens whose embeddings the model replaces with a picture's."""
    tower_name: str
    """The vision tower's module name in the model's backbone."""
    is_read_by_towers = False
    """Set by `engines.towers.Tower`: models then take media in place of pixels, so each needs a Tower."""

    def __init__(self, processor: Any, config: dict[str, Any], settings: MediaConfig, library: MediaLibrary) -> None:
        self.processor = processor
        self.budget = self._budget(settings)
        self._config = config
        self.library = library
        self.media_tokens = {self._placeholder(kind)[len(self._placeholder(kind)) // 2] for kind in ("image", "video")}

    def messages(self, messages: list[Message], media: Sequence[Medium]) -> list[Message]:
        """Return the messages in the form that this family's chat template expects."""
        return messages

    def expand(self, tokens: list[int], media: Sequence[Medium]) -> tuple[list[int], tuple[PromptMedium, ...]]:
        """Expand each media placeholder to its tokens. Raise ValueError if placeholders and media do not match."""
        views = self.budget.views(media)
        places = [place for place, token in enumerate(tokens) if token in self.media_tokens]
        wanted = sum(self._slots(medium, view) for medium, view in zip(media, views, strict=True))
        if len(places) > wanted:
            raise ValueError("its text holds one of the model's own tokens for an image or a video")
        if len(places) < wanted:
            raise ValueError("the chat template leaves out its images or videos")
        expanded: list[int] = []
        shown, done, free_places = [], 0, iter(places)
        for medium, view in zip(media, views, strict=True):
            placeholder, spans = self._placeholder(medium.kind), []
            expansion = self.processor.tokenizer.encode(self._expansion(medium, view), add_special_tokens=False)
            for _ in range(self._slots(medium, view)):
                start = next(free_places) - len(placeholder) // 2
                if start < done or tokens[start : start + len(placeholder)] != placeholder:
                    raise ValueError(f"the chat template does not mark its {medium.kind} as the model expects")
                expanded += tokens[done:start]
                spans.append(range(len(expanded), len(expanded) + len(expansion)))
                expanded += expansion
                done = start + len(placeholder)
            shown.append(PromptMedium(medium, view, tuple(spans)))
        return expanded + tokens[done:], tuple(shown)

    def positions(self, tokens: Sequence[int], media: Sequence[PromptMedium]) -> Ints | None:
        """Return position ids of shape [axes, tokens], or None if positions just count the tokens."""
        return None

    @abstractmethod
    def tensors(self, media: Sequence[PromptMedium]) -> dict[str, Tensor]:
        """The model's arguments for the media of a batch, in the order in which their tokens come."""

    @property
    @abstractmethod
    def merger_names(self) -> list[str]:
        """The modules of the backbone that turn the tower's features into embeddings."""

    def merger_stand_in(self) -> Module:
        """Return the module that replaces each merger while the tower runs alone."""
        return Identity()

    @abstractmethod
    def tower_arguments(self, shown: PromptMedium) -> list[Tensor]:
        """Return the tower's positional arguments, with the pixels first."""

    @abstractmethod
    def merger_inputs(self, tower_output: Any) -> list[Tensor]:
        """Return each merger's input, in the order of `merger_names`."""

    @abstractmethod
    def encoder_outputs(self, media: Sequence[PromptMedium], merged: Sequence[list[Tensor]]) -> dict[str, Any]:
        """The model's `mm_encoder_outputs`, from what the mergers made of each medium."""

    def vllm_prompt(self, tokens: Sequence[int], media: Sequence[PromptMedium]) -> dict[str, Any]:
        """Return the prompt that vLLM expands to the same tokens and pixels."""
        data: dict[str, list[Any]] = {}
        for shown in media:
            data.setdefault(self.vllm_kind(shown), []).extend(self._vllm_items(shown, self._pixels(shown)))
        return {
            "prompt_token_ids": self.collapsed(tokens, media),
            "multi_modal_data": data,
            "mm_processor_kwargs": self.processor_arguments(media),
        }

    def collapsed(self, tokens: Sequence[int], media: Sequence[PromptMedium]) -> list[int]:
        """Replace each picture's tokens with vLLM's placeholder."""
        collapsed = list(tokens)
        for shown in reversed(media):
            for span in reversed(shown.spans):
                collapsed[span.start : span.stop] = self._vllm_placeholder(shown.medium.kind)
        return collapsed

    def vllm_kind(self, shown: PromptMedium) -> Kind:
        return shown.medium.kind

    def correct_vllm_input(self, processed: Any, media: Sequence[PromptMedium]) -> None:
        """Restore, in place, any precision that vLLM's processing has lost."""
        return

    def _slots(self, medium: Medium, view: View) -> int:
        """Return the number of placeholders that the chat template writes for the medium."""
        return 1

    def _vllm_placeholder(self, kind: Kind) -> list[int]:
        return self._placeholder(kind)

    def _pixels(self, shown: PromptMedium) -> Pixels:
        return self.library.pixels(shown.medium, shown.view)

    @abstractmethod
    def _budget(self, settings: MediaConfig) -> Budget: ...

    @abstractmethod
    def _placeholder(self, kind: Kind) -> list[int]:
        """Return the placeholder that the chat template writes, with a media token in its middle."""

    @abstractmethod
    def _expansion(self, medium: Medium, view: View) -> str:
        """Return the text that replaces each of the medium's placeholders."""

    @abstractmethod
    def _vllm_items(self, shown: PromptMedium, pixels: Pixels) -> Iterator[Any]: ...

    @abstractmethod
    def processor_arguments(self, media: Sequence[PromptMedium]) -> dict[str, Any]:
        """Return the arguments that keep the processor from choosing frames or sizes of its own."""


def video_metadata(medium: Medium, view: View) -> VideoMetadata:
    """Times count from the start of the crop."""
    facts = medium.known
    return VideoMetadata(
        total_num_frames=facts.frames,
        fps=facts.rate,
        duration=facts.frames / facts.rate,
        frames_indices=list(view.indices),
    )
