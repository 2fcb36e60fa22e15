"""Chooses the frames and the resolution at which a model sees each image or video."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from filterloop.config.task import MediaConfig
from filterloop.kernels.vision import fitted_size, frame_indices, tiled_size
from filterloop.records.media import MediaInfo, Medium, View


@dataclass(frozen=True)
class Budget:
    """The media settings, with the model's own values for those that are unset. The defaults are Qwen2.5-VL's."""

    settings: MediaConfig
    fps: float = 2.0
    max_frames: int = 768
    frame_step: int = 2
    side_step: int = 28
    image_pixels: tuple[int, int] = (4 * 28 * 28, 16384 * 28 * 28)
    is_tiled: bool = False
    """Whether images are cut into square tiles of `side_step` pixels. A video frame is then one tile."""

    def views(self, media: Sequence[Medium]) -> list[View]:
        """Return a view for each medium of one prompt."""
        has_video = any(medium.kind == "video" for medium in media)
        return [self.video(m.known) if m.kind == "video" else self._image(m.known, has_video) for m in media]

    def video(self, facts: MediaInfo) -> View:
        settings = self.settings
        indices = frame_indices(
            facts.frames,
            facts.rate,
            fps=settings.fps or self.fps,
            fewest=settings.min_frames,
            most=settings.max_frames or self.max_frames,
            step=self.frame_step,
        )
        if self.is_tiled:
            return View(self.side_step, self.side_step, indices)
        share = settings.video_pixels / len(indices) * self.frame_step
        most = max(min(settings.max_frame_pixels, share), math.floor(1.05 * settings.min_frame_pixels))
        return View(*self._fitted(facts, settings.min_frame_pixels, most), indices)

    def _image(self, facts: MediaInfo, is_beside_video: bool) -> View:
        most = self.settings.max_image_pixels or max(self.image_pixels[1], self.settings.min_image_pixels or 0)
        if not self.is_tiled:
            return View(*self._fitted(facts, self.settings.min_image_pixels or min(self.image_pixels[0], most), most))
        # vLLM tiles all the pictures of a prompt alike, and frames are among them.
        along = 1 if is_beside_video else max(1, math.isqrt(min(most, self.image_pixels[1])) // self.side_step)
        return View(*tiled_size(facts.height, facts.width, tile=self.side_step, tiles_along=along))

    def _fitted(self, facts: MediaInfo, fewest: float, most: float) -> tuple[int, int]:
        return fitted_size(facts.height, facts.width, step=self.side_step, fewest_pixels=fewest, most_pixels=most)
