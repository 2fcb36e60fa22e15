"""SmolVLM2, which sees a video as a run of images, each after its time in words."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from filterloop.config.task import MediaConfig
from filterloop.media.budget import Budget
from filterloop.media.video import Pixels
from filterloop.media.vision import Vision, video_metadata
from filterloop.records.media import Kind, Medium, PromptMedium, View
from filterloop.records.samples import Message


class SmolVlm(Vision):
    tower_name = "vision_model"

    def messages(self, messages: list[Message], media: Sequence[Medium]) -> list[Message]:
        waiting = zip(media, self.budget.views(media), strict=True)

        def parts(content: Any) -> Iterator[Message]:
            for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
                yield from [part] if part["type"] == "text" else self._parts(*next(waiting))

        return [message | {"content": list(parts(message["content"]))} for message in messages]

    def tensors(self, media: Sequence[PromptMedium]) -> dict[str, Tensor]:
        arguments = {"input_data_format": "channels_last", "return_tensors": "pt"}
        made = [
            self.processor.image_processor([list(self._pixels(one))], **self.processor_arguments([one]), **arguments)
            for one in media
        ]
        # The model takes tiles in order, whichever row they are filed under.
        return {"pixel_values": torch.cat([tiles["pixel_values"] for tiles in made], dim=1)}

    @property
    def merger_names(self) -> list[str]:
        return ["connector"]

    def tower_arguments(self, shown: PromptMedium) -> list[Tensor]:
        return [self.tensors([shown])["pixel_values"][0]]

    def merger_inputs(self, tower_output: Any) -> list[Tensor]:
        return [tower_output.last_hidden_state]

    def encoder_outputs(self, media: Sequence[PromptMedium], merged: Sequence[list[Tensor]]) -> dict[str, Any]:
        return {"image": BaseModelOutputWithPooling(pooler_output=torch.cat([tiles for [tiles] in merged]))}

    def vllm_kind(self, shown: PromptMedium) -> Kind:
        return "image"

    def _parts(self, medium: Medium, view: View) -> Iterator[Message]:
        if medium.kind == "image":
            yield {"type": "image"}
            return
        # Older versions of transformers count the frames by the shape of their pixels.
        shape = {"video_metadata": [video_metadata(medium, view)], "pixel_values": torch.empty(1, len(view.indices))}
        whole = self.processor.replace_video_token(shape, 0)
        for index, text in enumerate(whole.split(self._expansion(medium, view))):
            if index:
                yield {"type": "image"}
            yield {"type": "text", "text": text}

    def _budget(self, settings: MediaConfig) -> Budget:
        images, videos = self.processor.image_processor, self.processor.video_processor
        tile = images.max_image_size["longest_edge"]
        longest = images.size["longest_edge"] if images.do_image_splitting else tile
        return Budget(
            settings,
            fps=videos.fps or 1.0,
            max_frames=videos.num_frames or 64,
            frame_step=1,
            side_step=tile,
            image_pixels=(tile**2, longest**2),
            is_tiled=True,
        )

    def _slots(self, medium: Medium, view: View) -> int:
        return len(view.indices)

    def _placeholder(self, kind: Kind) -> list[int]:
        return [self.processor.image_token_id]

    def _expansion(self, medium: Medium, view: View) -> str:
        rows, columns = view.height // self.budget.side_step, view.width // self.budget.side_step
        tiles = {"rows": [[rows]], "cols": [[columns]]} if rows * columns > 1 else {"rows": [[0]], "cols": [[0]]}
        return str(self.processor.replace_image_token(tiles, 0))

    def _vllm_items(self, shown: PromptMedium, pixels: Pixels) -> Iterator[Any]:
        yield from pixels

    def processor_arguments(self, media: Sequence[PromptMedium]) -> dict[str, Any]:
        return {"size": {"longest_edge": max(media[0].view.height, media[0].view.width)}}
