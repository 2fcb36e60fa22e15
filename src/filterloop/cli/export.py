"""`filterloop export`: a run's best model and a pool."""

import json
from pathlib import Path
from typing import Any

import click

from filterloop.cli.options import guard_option, json_option, traceback_option
from filterloop.errors import BadInput
from filterloop.report.text import printable, score_text


@click.command()
@click.argument("run", required=False)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="The folder.  [default: export-RUN]")
@click.option("--only", type=click.Choice(["model", "pool"]), help="Leave the other out.")
@click.option(
    "--round",
    "round_number",
    type=click.IntRange(0),
    metavar="N",
    help="The pool for round N.  [default: the last kept]",
)
@click.option("--merge", is_flag=True, help="Fold a LoRA adapter into its base model.")
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="The weights' type.  [default: as stored, which is float32 after training]",
)
@click.option(
    "--push-to-hub", metavar="OWNER/NAME", help="Also upload the model, with a card, to the Hugging Face Hub."
)
@click.option("--public", is_flag=True, help="Let that repository be public. Otherwise it is private.")
@guard_option
@json_option
@traceback_option
def export(**options: Any) -> None:
    """Copy out the best model, and a pool in its data's format."""
    export_run(**options)


def export_run(
    run: str | None,
    out: Path | None,
    only: str | None,
    round_number: int | None,
    merge: bool,
    guard_formulas: bool,
    as_json: bool,
    dtype: str | None = None,
    push_to_hub: str | None = None,
    public: bool = False,
) -> None:
    from filterloop.api.export.model import ModelOptions
    from filterloop.api.export.run import export_results
    from filterloop.api.export.upload import HubRepo

    if public and push_to_hub is None:
        raise BadInput("--public is for an upload. Add --push-to-hub OWNER/NAME.")
    options = ModelOptions(merge, dtype, None if push_to_hub is None else HubRepo(push_to_hub, public))
    summary, model, pool = export_results(run, out, only, round_number, options, guard_formulas=guard_formulas)
    if as_json:
        print(json.dumps({"run": summary.run, "model": model and vars(model), "pool": pool and vars(pool)}, indent=1))
        return
    lines = [f"From run {summary.run}{'' if summary.has_reached_its_end else ', which has not reached its end'}:"]
    if model:
        which = "the starting model, which no round has matched" if model.round is None else f"from round {model.round}"
        lines.append(f"{model.path} is the best model, {which} (validation {score_text(model.validation)}).")
        lines += [f"  {note}" for note in model.notes]
    if pool:
        lines.append(f"The pool for round {pool.round} has {pool.samples} samples, in {', '.join(pool.paths)}.")
        lines += [f"  {note}" for note in pool.notes]
    print(printable("\n".join(lines)))
