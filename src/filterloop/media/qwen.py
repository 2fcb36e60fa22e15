"""Qwen's vision-language models, which differ in how they encode a frame's time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from filterloop.config.task import MediaConfig
from filterloop.kernels.arrays import Ints
from filterloop.kernels.vision import Grid, grid_positions
from filterloop.media.budget import Budget
from filterloop.media.video import Pixels
from filterloop.media.vision import Vision, video_metadata
from filterloop.records.media import Kind, Medium, PromptMedium, View

_START, _END = "<|vision_start|>", "<|vision_end|>"


class _RowPerToken(Module):
    """Qwen2.5-VL's tower puts its merger's rows back in the order of the tokens, so a stand-in must give as many."""

    def __init__(self, patches_per_token: int) -> None:
        super().__init__()
        self._patches_per_token = patches_per_token

    def forward(self, patches: Tensor) -> Tensor:
        return torch.unflatten(patches, 0, (-1, self._patches_per_token))


class Qwen2(Vision):
    """Qwen2-VL encodes only the order of the frames."""

    tower_name = "visual"

    def positions(self, tokens: Sequence[int], media: Sequence[PromptMedium]) -> Ints:
        grids = [grid for shown in media for grid in self._grids(shown)]
        return grid_positions(np.isin(tokens, list(self.media_tokens)), grids)

    def tensors(self, media: Sequence[PromptMedium]) -> dict[str, Tensor]:
        pieces: dict[str, list[Tensor]] = {}
        as_it_is = {"do_resize": False, "input_data_format": "channels_last", "return_tensors": "pt"}
        for shown in media:
            pixels = self._pixels(shown)
            if shown.medium.kind == "video":
                made = self.processor.video_processor([pixels], do_sample_frames=False, **as_it_is)
            else:
                made = self.processor.image_processor([pixels[0]], **as_it_is)
            for name, tensor in made.items():
                pieces.setdefault(name, []).append(tensor)
        return {name: torch.cat(tensors) for name, tensors in pieces.items()}

    @property
    def merger_names(self) -> list[str]:
        return ["visual.merger"]

    def merger_stand_in(self) -> Module:
        return _RowPerToken(self._config["vision_config"]["spatial_merge_size"] ** 2)

    def tower_arguments(self, shown: PromptMedium) -> list[Tensor]:
        tensors = self.tensors([shown])
        pixels = "pixel_values_videos" if shown.medium.kind == "video" else "pixel_values"
        return [tensors[pixels], tensors[f"{shown.medium.kind}_grid_thw"]]

    def merger_inputs(self, tower_output: Any) -> list[Tensor]:
        parts = [tower_output.pooler_output, *tower_output.get("deepstack_features", ())]
        return [part.flatten(0, 1) for part in parts]

    def encoder_outputs(self, media: Sequence[PromptMedium], merged: Sequence[list[Tensor]]) -> dict[str, Any]:
        by_kind: dict[str, list[list[Tensor]]] = {}
        for shown, parts in zip(media, merged, strict=True):
            by_kind.setdefault(shown.medium.kind, []).append(parts)
        return {kind: self._encoder_output(*zip(*parts, strict=True)) for kind, parts in by_kind.items()}

    def _encoder_output(self, embeddings: Sequence[Tensor], *deepstack: Sequence[Tensor]) -> Any:
        return BaseModelOutputWithPooling(pooler_output=embeddings)

    def _budget(self, settings: MediaConfig) -> Budget:
        images = self.processor.image_processor
        return Budget(
            settings,
            frame_step=images.temporal_patch_size,
            side_step=images.patch_size * images.merge_size,
            image_pixels=(images.size["shortest_edge"], images.size["longest_edge"]),
        )

    def _grid(self, view: View) -> Grid:
        side = self.budget.side_step
        return Grid(-(-len(view.indices) // self.budget.frame_step), view.height // side, view.width // side)

    def _grids(self, shown: PromptMedium) -> list[Grid]:
        return [self._grid(shown.view)]

    def _token(self, kind: Kind) -> str:
        return str(self.processor.video_token if kind == "video" else self.processor.image_token)

    def _placeholder(self, kind: Kind) -> list[int]:
        return list(self.processor.tokenizer.convert_tokens_to_ids([_START, self._token(kind), _END]))

    def _expansion(self, medium: Medium, view: View) -> str:
        grid = self._grid(view)
        return _START + self._token(medium.kind) * (grid.times * grid.rows * grid.columns) + _END

    def _vllm_items(self, shown: PromptMedium, pixels: Pixels) -> Iterator[Any]:
        if shown.medium.kind == "image":
            yield pixels[0]
        else:
            yield pixels, {**video_metadata(shown.medium, shown.view), "do_sample_frames": False}

    def processor_arguments(self, media: Sequence[PromptMedium]) -> dict[str, Any]:
        return {"do_resize": False, "do_sample_frames": False}


class Qwen25(Qwen2):
    """A frame's position on the time axis grows with its time."""

    def correct_vllm_input(self, processed: Any, media: Sequence[PromptMedium]) -> None:
        # vLLM rounds this to the model's type. In bfloat16 the end of a long video would move by up to 0.4%.
        videos = [shown for shown in media if shown.medium.kind == "video"]
        for shown, item in zip(videos, processed["mm_kwargs"].get("video", ()), strict=True):
            item["second_per_grid_ts"].data = torch.tensor(self._seconds_per_grid(shown))

    def _grids(self, shown: PromptMedium) -> list[Grid]:
        grid = self._grid(shown.view)
        if shown.medium.kind == "image":
            return [grid]
        per_second = self._config["vision_config"]["tokens_per_second"]
        return [grid._replace(time_step=self._seconds_per_grid(shown) * per_second)]

    def _seconds_per_grid(self, shown: PromptMedium) -> float:
        """Use float32, as transformers and vLLM do. Positions are rounded down, so the last digit can shift one."""
        return float(np.float32(self.budget.frame_step / video_metadata(shown.medium, shown.view).sampled_fps))


class Qwen3(Qwen2):
    """Qwen3-VL writes a time stamp as text before each pair of frames."""

    @property
    def merger_names(self) -> list[str]:
        layers = self._config["vision_config"]["deepstack_visual_indexes"]
        return [*super().merger_names, *(f"visual.deepstack_merger_list.{index}" for index in range(len(layers)))]

    def _encoder_output(self, embeddings: Sequence[Tensor], *deepstack: Sequence[Tensor]) -> Any:
        return BaseModelOutputWithDeepstackFeatures(pooler_output=embeddings, deepstack_features=list(deepstack))

    def _grids(self, shown: PromptMedium) -> list[Grid]:
        grid = self._grid(shown.view)
        return [grid._replace(times=1)] * grid.times

    def _expansion(self, medium: Medium, view: View) -> str:
        if medium.kind == "image":
            return super()._expansion(medium, view)
        grid, merge = self._grid(view), self.processor.video_processor.merge_size
        shape = {
            "video_grid_thw": torch.tensor([[grid.times, grid.rows * merge, grid.columns * merge]]),
            "video_metadata": [video_metadata(medium, view)],
        }
        return str(self.processor.replace_video_token(shape, 0))

    def _vllm_placeholder(self, kind: Kind) -> list[int]:
        # Each pair brings its own start and end. With some versions of transformers, vLLM would keep the outer ones.
        return self._placeholder(kind)[1:2] if kind == "video" else self._placeholder(kind)
