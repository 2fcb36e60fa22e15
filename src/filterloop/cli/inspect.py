"""`filterloop inspect`: how data files are read, with no model and no config."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import click

from filterloop.cli.options import column_mapping, column_option, format_option, json_option, traceback_option
from filterloop.errors import BadInput
from filterloop.report.text import printable


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@format_option
@column_option
@click.option("--media", is_flag=True, help="Also open every image and video.")
@click.option(
    "--media-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where media paths start.  [default: FILE's folder]",
)
@json_option
@traceback_option
def inspect(
    files: Sequence[str], format_name: str, columns: Sequence[str], media: bool, media_root: Path | None, as_json: bool
) -> None:
    """Show how data files are read, and what is set aside."""
    from filterloop.api import inspecting
    from filterloop.records.intake import describe_set_aside

    mapping = column_mapping(columns)
    with redirect_stdout(sys.stderr):
        found = inspecting.inspect(*files, format=format_name, columns=mapping, open_media=media, media_root=media_root)
    samples, names = found.samples, ", ".join(files)
    if as_json:
        document = {
            "format": found.format,
            "samples": [inspecting.sample_json(sample) for sample in samples],
            "set_aside": [row.model_dump() for row in found.set_aside],
            "warnings": found.warnings,
            "spans_past_the_end": found.spans_past_the_end,
        }
        print(json.dumps(document, indent=1))
    if not samples:
        raise BadInput("\n  ".join([f"{names} has no usable rows.", *describe_set_aside(found.set_aside)]))
    if not as_json:
        lines = [f"{names}: {len(samples)} samples, read as {found.format}.", *describe_set_aside(found.set_aside)]
        lines += found.warnings
        if not media and (count := sum(len(sample.media) for sample in samples)):
            lines.append(f"Its {count} images and videos were not opened. Add --media to check them.")
        first = json.dumps(inspecting.sample_json(samples[0]), indent=1, ensure_ascii=False)
        print(printable("\n".join([*lines, "", "The first sample:", first])))
