"""Assembling the report from its parts and the template, and writing it to a file."""

import base64
import gzip
import hashlib
import json
import re
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from filterloop.errors import BadInput
from filterloop.faults import is_disk_full
from filterloop.files import write_text
from filterloop.records.comparison import Comparison
from filterloop.records.evaluation import EvaluationReport
from filterloop.records.intake import Splits
from filterloop.report.comparison import arm_rows, closing_lines, evaluation_notes, evaluation_rows
from filterloop.report.html import overview
from filterloop.report.html.charts import Figure, differences_figure, moves_figure, score_figures, spread_figure
from filterloop.report.html.overview import time_figure, time_rows, time_spent
from filterloop.report.html.samples import SampleTable
from filterloop.report.html.source import Source, comparison_of, own_arm_of, runs_of, validation_scores
from filterloop.report.html.training import DEFAULT_ROLLOUTS, rollouts_by_step, training_charts
from filterloop.report.intake import describe_intake
from filterloop.report.rollouts import Training
from filterloop.report.text import last_part, sanitize
from filterloop.store.home import Home
from filterloop.store.relocation import open_home
from filterloop.store.runs import find_run

_ASSETS = Path(__file__).with_name("assets")
# Below this the samples stay plain text, which other tools can search.
_PACKED_FROM_CHARACTERS = 4_000_000


def write_report(
    run: str | None, out: Path | None, details: int, thumbnails: int, rollouts: int
) -> tuple[Source, Path]:
    """Return the run that was reported on, and the file."""
    home = open_home()
    source = Source(home, find_run(home, run))
    # A comparison ends with a control, but is about the config.
    if run is None and (own := own_arm_of(source)):
        source = Source(home, own)
    file = (out or Path(f"report-{source.run.name}.html")).absolute()
    _require_harmless(file, home)
    page = render_page(source, details, thumbnails, rollouts)
    try:
        write_text(file, page)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise BadInput(f"--out: cannot write {file}: {error.strerror}.") from None
    return source, file


def _require_harmless(file: Path, home: Home) -> None:
    if file.exists() and file.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--out: {file} exists, and would be lost. Give a name that ends in .html.")
    if home.entry_holding(file.resolve()):
        raise BadInput(f"--out: {file} is among the store's stages, which must not change. Name another.")


def render_page(source: Source, details: int, thumbnails: int, rollouts: int = DEFAULT_ROLLOUTS) -> str:
    summary, comparison = source.summary, comparison_of(source)
    scores, spent = validation_scores(source), time_spent(source)
    arms = runs_of(source, comparison) if comparison else []
    figures = {"score": score_figures(summary, scores, arms, comparison.by if comparison else "tokens")}
    if any(one.seconds for one in spent):
        figures["time"] = {"time": time_figure(spent)}
    samples, intake = None, []
    if folder := source.folder(None, "intake"):
        with source.unless_unreadable("The samples"):
            intake, table = describe_intake(Splits(folder).report), SampleTable(source, Splits(folder))
            if len(table.standings) > 1:
                figures["moves"] = {"moves": moves_figure(table.standings)}
            elif table.standings:
                figures["moves"] = {"spread": spread_figure(table.standings[0])}
            samples = table.content(details, thumbnails)
    training = Training(source.run, source.leave_out, summary)
    curves, by_step = training_charts(training), rollouts_by_step(source, training, rollouts)
    figures |= {name: {"curve": chart.figure} for name, chart in curves.items()}
    if comparison:
        figures["arms"] = _comparison_figures(comparison)
    if summary.evaluation:
        figures["evaluation"] = _evaluation_figures(summary.evaluation)
    return _render(
        summary=summary,
        title=summary.name or last_part(summary.config),
        facts=overview.facts(source),
        ending=overview.ending(source),
        cards=list(overview.cards(source, scores, spent)),
        warnings=overview.warnings_by_round(summary),
        rounds=overview.round_rows(summary, scores),
        was_revalidated=any(stage.name == "baseline" and stage.subject for stage in summary.stages),
        comparison=comparison and (arm_rows(comparison), closing_lines(comparison)),
        evaluation=summary.evaluation and (evaluation_rows(summary.evaluation), evaluation_notes(summary.evaluation)),
        times=time_rows(spent),
        intake=intake,
        charts={name: list(views) for name, views in figures.items() if views},
        figures=_embedded({name: list(views.values()) for name, views in figures.items()}),
        curves={name: chart.title for name, chart in curves.items()},
        has_trained=bool(training.rounds),
        why_steps_are_missing=training.why_steps_are_missing(),
        rollouts=by_step and _embedded(by_step),
        samples=samples and _embedded(samples),
        has_lost_stages=source.has_lost_stages,
        left_out=source.left_out,
    )


def _comparison_figures(comparison: Comparison) -> dict[str, Figure]:
    found = [(f"against {last_part(arm.name)}", arm.difference) for arm in comparison.arms if arm.difference]
    return {"test": differences_figure(found, f"what {last_part(comparison.arms[0].name)} gains in test score")}


def _evaluation_figures(report: EvaluationReport) -> dict[str, Figure]:
    """Return a figure for each suite, since a game's scores run to 100 and a data set's to 1."""
    found = {
        suite: [(arm.name, gain) for arm in report.arms if (gain := arm.suites[suite].difference)]
        for suite in report.suites
    }
    baseline = report.arms[0].name
    return {suite: differences_figure(own, f"gain over {baseline} on {suite}") for suite, own in found.items() if own}


def _embedded(content: object) -> Markup:
    """Return JSON, gzipped in base64 if it is long. Neither has a `<`, which could end the script element."""
    text = json.dumps(content, ensure_ascii=False, separators=(",", ":"))
    if len(text) >= _PACKED_FROM_CHARACTERS:
        return Markup(base64.b64encode(gzip.compress(text.encode(), 4, mtime=0)).decode())
    return Markup(text.replace("<", "\\u003c"))


def _prose(text: str) -> Markup:
    """Escape one of our messages, and show what it has in backticks as code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(sanitize(text)))))


def _render(**parts: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # This way no text reaches the page with a secret or a control character in it.
        finalize=lambda value: value if isinstance(value, Markup) else sanitize(str(value)),
    )
    environment.filters["prose"] = _prose
    own = "\n".join(
        (_ASSETS / name).read_text("utf-8") for name in ("page.js", "charts.js", "samples.js", "rollouts.js")
    )
    scripts = [get_plotlyjs(), own]
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    return environment.get_template("page.html").render(
        parts,
        style=Markup((_ASSETS / "page.css").read_text("utf-8")),
        scripts=map(Markup, scripts),
        allowed_scripts=Markup(" ".join(f"'sha256-{digest}'" for digest in digests)),
        written=overview.time_stamp(datetime.now(UTC)),
        version=version("filterloop"),
    )
