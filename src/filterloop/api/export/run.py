"""Exporting a run's best model and one of its pools into a folder that outlives the store."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from filterloop.api.export.model import ExportedModel, ModelOptions, best_checkpoint, export_model
from filterloop.api.export.pool import ExportedPool, export_pool
from filterloop.config.loading import load_config
from filterloop.errors import BadInput
from filterloop.faults import is_disk_full
from filterloop.records.summary import RunSummary
from filterloop.store.relocation import open_home
from filterloop.store.runs import find_run, latest_loop


def export_results(
    run: str | None,
    out: Path | None,
    only: str | None,
    round_number: int | None,
    options: ModelOptions,
    *,
    guard_formulas: bool,
) -> tuple[RunSummary, ExportedModel | None, ExportedPool | None]:
    if (only == "model" and round_number is not None) or (only == "pool" and options != ModelOptions()):
        raise BadInput(
            "--round chooses a pool, and --merge, --dtype and --push-to-hub are for the model. "
            "--only leaves that one out."
        )
    home = open_home()
    chosen = find_run(home, run) if run else latest_loop(home)
    summary, folder = chosen.summary(), (out or Path(f"export-{chosen.name}")).absolute()
    if summary.is_arm and not run:
        raise BadInput(
            f"The latest run, {chosen.name}, is an arm of a comparison, and may be a control. Name the run to export."
        )
    if summary.only_scores:
        raise BadInput(f"Run {chosen.name} only scores, so it has no model or pool. See `filterloop filter --scores`.")
    if home.entry_holding(folder.resolve()):
        raise BadInput(f"--out: {folder} is among the store's stages, which must not change. Name another.")
    model = pool = None
    try:
        with redirect_stdout(sys.stderr):
            # The model is checked before anything is written.
            best = None if only == "pool" else best_checkpoint(home, summary, folder, options)
            if only != "model":
                pool = export_pool(home, chosen, round_number, folder, guard_formulas=guard_formulas)
            if best:
                model = export_model(home, summary, load_config(str(chosen.config)), best, folder, options)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise BadInput(f"Cannot export to {folder}: {error}") from None
    return summary, model, pool
