"""Time and memory, by phase."""

import resource
import time
from collections import defaultdict
from statistics import median

import torch

Figures = dict[str, float]


class Clock:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._steps: list[defaultdict[str, float]] = []
        self._since = 0.0

    def start_step(self) -> None:
        self._steps.append(defaultdict(float))
        self._since = self._now()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
            self._steps[-1]["resident_gib"] = torch.cuda.memory_allocated() / 2**30

    def end(self, phase: str) -> None:
        """It took the time since the last one ended."""
        before, self._since = self._since, self._now()
        step = self._steps[-1]
        step[phase] += self._since - before
        step["step"] += self._since - before
        peak = torch.cuda.max_memory_allocated() if self._on_gpu else resource.getrusage(0).ru_maxrss * 1024
        step["peak_gib"] = max(step["peak_gib"], peak / 2**30)
        if self._on_gpu:
            step[f"{phase}_added_gib"] = peak / 2**30 - step["resident_gib"]
            torch.cuda.reset_peak_memory_stats()

    def count(self, tokens: int) -> None:
        self._steps[-1]["completion_tokens"] += tokens

    def figures(self) -> Figures:
        """Medians, without the first step."""
        first, *timed = self._steps
        return {name: median(step[name] for step in timed) for name in first} | {"first_step": first["step"]}

    def _now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()
