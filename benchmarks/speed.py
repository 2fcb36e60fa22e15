"""Training steps against stock GRPOTrainer's, on the hardware at hand: python benchmarks/speed.py [--json]

Each trainer runs in a process of its own, on the same model and tokens. A speed-up is over whichever of TRL's settings
was fastest in that phase. The update is the forward and backward pass; the step adds generation and the optimizer.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

from filterloop.privacy import turn_off_usage_reports
from steps.clock import Figures
from steps.ours import time_ours
from steps.stock import VARIANTS, applies, time_stock
from steps.work import SMOL, WORKS, Setting, Work, write_model

T = TypeVar("T")

_USUAL = {"cuda": ("qwen2.5-3b", ["video", "long-prompt", "long-answers"]), "cpu": (SMOL, ["short-answers"])}
_PHASES = ("generation", "update", "optimizer", "step")
_SIZES = ("peak_gib", "resident_gib", "update_added_gib")


def apart(function: Callable[..., T], *arguments: object) -> T:
    """So that none inherits another's memory or patched classes. This process must leave CUDA alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), os.dup2, (2, 1)) as process:
        return process.submit(function, *arguments).result()


def measure(work: Work, setting: Setting, variants: list[str]) -> dict[str, Any]:
    ours = _logged(work, "filterloop", apart(time_ours, work, setting))
    stock, failed = {}, {}
    for variant in (variant for variant in variants if applies(variant, work, setting)):
        try:
            stock[variant] = _logged(work, variant, apart(time_stock, work, setting, variant))
        except Exception as error:
            failed[variant] = f"{type(error).__name__}: {error}"[:300]
    if any(figures["completion_tokens"] != work.group * work.completion for figures in (ours, *stock.values())):
        sys.exit(f"The trainers did not all learn from {work} tokens.")
    found = {"work": str(work), "filterloop": ours, "trl": stock, "failed": failed}
    if not stock:
        return found
    best = {name: min(figures[name] for figures in stock.values()) for name in ours}
    return found | {
        "update_speedup": best["update"] / ours["update"],
        "step_speedup": sum(best[phase] for phase in _PHASES[:-1]) / ours["step"] if work.engine else None,
        "memory_ratio": ours["peak_gib"] / best["peak_gib"],
    }


def _logged(work: Work, name: str, figures: Figures) -> Figures:
    times = "".join(f"  {phase} {figures[phase]:.3f}" for phase in (*_PHASES, "first_step"))
    sizes = "".join(f"  {size} {figures[size]:.1f}" for size in _SIZES if size in figures)
    print(f"{work}  {name:22}{times}{sizes}", file=sys.stderr)
    return figures


def _hardware() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, help="the first gives the headline figures")
    parser.add_argument("--trl", nargs="*", choices=VARIANTS, default=list(VARIANTS), help="the settings to try")
    parser.add_argument("--model", help="a model's name, or qwen2.5-3b or tiny for random weights")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    turn_off_usage_reports()
    warnings.simplefilter("ignore")
    gpu = apart(_hardware)
    device = "cuda" if gpu else "cpu"
    model, works = options.model or _USUAL[device][0], options.work or _USUAL[device][1]
    with tempfile.TemporaryDirectory() as folder:
        apart(write_model, model, device, Path(folder))
        found = [measure(WORKS[name], Setting(Path(folder), device, options.steps), options.trl) for name in works]
    hardware = gpu or f"{torch.get_num_threads()} CPU threads"
    if options.json:
        headline = {name: found[0].get(name) for name in ("update_speedup", "step_speedup")}
        print(json.dumps({"hardware": hardware, "model": model, **headline, "works": found}))
        return
    for result in found:
        ratios = (name for name in ("update_speedup", "step_speedup", "memory_ratio") if result.get(name))
        print(f"{hardware}, {result['work']}:", ", ".join(f"{name} {result[name]:.2f}" for name in ratios))
        for variant, error in result["failed"].items():
            print(f"  TRL failed with {variant}: {error}")


if __name__ == "__main__":
    main()
