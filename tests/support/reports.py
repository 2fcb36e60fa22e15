"""Writing a run's report, and reading it in a browser."""

import json
from contextlib import contextmanager

from filterloop.records.comparison import Arm, ArmRun, Comparison, Difference
from filterloop.records.compute import Compute
from filterloop.records.samples import Sample
from filterloop.records.summary import RunSummary
from filterloop.report.html.page import render_page
from filterloop.report.html.source import Source
from filterloop.store.home import Home
from synthetic_store import write_run

UNCLEAR = Difference(mean=0.02, low=-0.03, high=0.07, verdict="no measurable difference")


def plain_run(home, name="aaaaaaaa", count=60, rounds=2, **options):
    samples = [Sample(f"s{n}", f"What follows item{n}x?", n + 1, source=f"set{n % 2}") for n in range(count)]
    return write_run(home, name, samples, lambda total: [f"reply{n}y" for n in range(total)], rounds, **options)


def compared(home, names):
    """Two seeds of each arm. Returns the runs of the first."""
    spent, arms, runs = Compute(generated_tokens=2400, trained_tokens=1000), [], []
    for place, name in enumerate(names):
        runs.append([plain_run(home, f"arm{place}run{seed}", count=4, seed=2 * place + seed) for seed in (0, 1)])
        told = [
            ArmRun(seed=seed, run=run.name, rounds=2, test=0.5, compute=spent, stop_reason=None)
            for seed, run in enumerate(runs[-1])
        ]
        difference = UNCLEAR if place else None
        arms.append(Arm(name=name, test=0.5, compute=spent, compute_to_target=None, difference=difference, runs=told))
    found = Comparison(config="synthetic", by="tokens", test_samples=16, test_at_start=0.3, target=None, arms=arms)
    found.write(home / "comparisons" / "one.json")
    return runs[0]


def amend(run, /, **changes):
    RunSummary.read(run.summary_file).model_copy(update=changes).write(run.summary_file)


def source_of(run):
    return Source(Home(run.folder.parent.parent), run)


def report_of(run, details=1000, thumbnails=300, **more):
    return render_page(source_of(run), details, thumbnails, **more)


def embedded(html, name):
    return json.loads(html.partition(f'<script id="{name}-data" type="text/plain">')[2].partition("</script>")[0])


def readable(html):
    return html.partition("<body>")[2].partition("<script")[0]


@contextmanager
def opened(page, html, folder):
    """Fails on any request, dialog or error, of which a breach of the page's own policy is one."""
    (file := folder / "report.html").write_text(html, encoding="utf-8")
    faults = []
    listeners = {
        "request": lambda request: request.url == file.as_uri() or faults.append(request.url),
        "console": lambda message: message.type == "error" and faults.append(message.text),
        "pageerror": lambda error: faults.append(error),
        "dialog": lambda dialog: (faults.append(dialog.message), dialog.dismiss()),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        page.goto(file.as_uri(), timeout=120_000)
        shown = "".join(f".{part}s-shown" for part in ("sample", "rollout") if f'id="{part}-data"' in html)
        page.wait_for_selector(f"body.charts-drawn{shown}", timeout=120_000)
        yield page
        assert not page.locator("a").count()
    finally:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        assert not faults
