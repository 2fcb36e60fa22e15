"""The report in Chromium. `opened` fails each of these tests if a request leaves the page."""

import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from browser import browser_page
from episodes import episode, exchange, run_with
from filterloop.files.hashing import file_digest
from filterloop.records.evaluation import ArmResult, EvaluationReport, SuiteFacts, SuiteResult
from filterloop.records.media import MediaInfo, Medium
from filterloop.records.samples import Sample
from filterloop.report.html import page as report_page
from media_files import numbered_frames, numbers_on, png, write_video
from reports import UNCLEAR, amend, compared, opened, plain_run, report_of
from synthetic_store import write_run
from trained_runs import HACK, hacked_run, rollout, write_training

MARKUP = "<!--<script>alert(1)</script><img src=x><a href='x'>a</a><b>[link](x) | &lt; %{x} {{7*7}} \x1b[31m"
AS_TEXT = MARKUP.replace("\x1b", "\\x1b")


@pytest.fixture(scope="module")
def page():
    with browser_page() as one:
        yield one


def ids_on(page):
    return page.locator("tr.sample .id").all_text_contents()


def search(page, query):
    page.fill("#search", query)
    return ids_on(page)


def hover_text(page, section, trace):
    chart = page.locator(f"#{section} .chart")
    chart.evaluate("(chart, trace) => Plotly.Fx.hover(chart, [{curveNumber: trace, pointNumber: 0}])", trace)
    return chart.locator(".hovertext").text_content()


@pytest.mark.parametrize("is_packed", [False, True])
def test_samples_are_searched_filtered_sorted_and_opened(page, tmp_path, monkeypatch, is_packed):
    if is_packed:
        monkeypatch.setattr(report_page, "_PACKED_FROM_CHARACTERS", 0)
    run = plain_run(tmp_path)
    html, last = report_of(run, details=10 if is_packed else 60), run.summary().rounds[-1]
    assert ("item17x" in html) != is_packed
    with opened(page, html, tmp_path):
        first = ids_on(page)
        page.click("#next")
        assert page.text_content("#count") == "21\N{EN DASH}40 of 60"
        assert len({*first, *ids_on(page)}) == 40
        assert search(page, "ITEM17x") == search(page, "set1 item17") == search(page, '"follows item17"') == ["s17"]
        assert search(page, "s5")[0] == "s5"
        assert search(page, "set0 item17") == search(page, ".*") == []
        assert "None of the 60" in page.text_content("#count")

        assert search(page, first[0])[0] == first[0]
        page.click("tr.sample")
        assert "Rollouts: 4" in page.text_content(".details")
        assert first[0] in search(page, page.locator(".story pre").first.text_content())

        search(page, "")
        page.select_option("#pool", "1")
        assert f"of {last.kept} that match" in page.text_content("#count")
        page.select_option("#pool", "")
        page.select_option("#order", "hardest")
        scores = page.locator("tr.sample .chip:last-child").all_text_contents()
        assert scores == sorted(scores)
        page.select_option("#status", label="too easy")
        assert f"of {last.dropped['too_easy']} that match" in page.text_content("#count")

        page.click("#score button:text('seconds')")
        assert page.text_content("#score .xtitle") == "device-seconds"
        if is_packed:
            page.select_option("#status", "")
            name = search(page, next(f"s{n}" for n in range(60) if f"s{n}" not in first))[0]
            page.click("tr.sample")
            assert page.locator(".story").count() == 2
            assert page.text_content(".details code") == f"filterloop why {name} {run.name}"


def test_users_text_stays_text(page, tmp_path):
    sample = Sample(MARKUP, f"{MARKUP} \ud800", MARKUP[:40], source=MARKUP)
    run = write_run(tmp_path, "aaaaaaaa", [sample], lambda count: [MARKUP] * count, 1)
    [row] = run.summary().rounds
    row = row.model_copy(update={"warnings": [MARKUP], "validation_sets": {MARKUP: 0.5, "other": 0.5}})
    amend(run, config=MARKUP, state="failed", reason=MARKUP, rounds=[row])
    with opened(page, report_of(run), tmp_path):
        assert search(page, "</script>") == [AS_TEXT]
        page.click("tr.sample")
        for place in ("h1", ".cause", "#warnings", "#rounds thead", ".source", ".prompt", ".details pre", ".story pre"):
            assert AS_TEXT in page.text_content(place), place
        assert page.title().startswith(AS_TEXT)
        assert not page.locator("img, b, main script").count()


def test_an_arms_name_stays_text_in_legends_labels_and_hover_text(page, tmp_path):
    run = compared(tmp_path, ["band", MARKUP])[0]
    with opened(page, report_of(run), tmp_path):
        assert page.locator("#score .legendtext").all_text_contents() == ["band", AS_TEXT, "this run"]
        assert AS_TEXT in hover_text(page, "score", 3)
        assert AS_TEXT in page.text_content("#arms .ytick")
        assert AS_TEXT in hover_text(page, "arms", 0)


def test_an_evaluation_shows_its_table(page, tmp_path):
    def arm(name, score, difference):
        result = SuiteResult(score=score, generated_tokens=1200, difference=difference)
        return ArmResult(name=name, strategy="sample", model="m", scores={MARKUP: score}, suites={MARKUP: result})

    arms, run = [arm("plain", 0.4, None), arm("tuned", 0.42, UNCLEAR)], plain_run(tmp_path, count=4)
    found = EvaluationReport(arms=arms, suites={MARKUP: SuiteFacts(measure="score", size=16)})
    stages = [run.summary().stages[0].model_copy(update={"subject": MARKUP})]
    amend(run, kind="evaluate", evaluation=found, stages=stages, rounds=[], baseline=None, best=None)
    with opened(page, report_of(run), tmp_path):
        cells = page.locator("#evaluation tbody tr:last-child td").all_text_contents()
        assert cells[:5] == [AS_TEXT, "tuned", "0.420", "+0.020 (-0.030 to +0.070)", "1,200"]
        assert AS_TEXT in page.text_content("#evaluation .xtitle")
        assert page.text_content("#time .xtick") == AS_TEXT


def test_thumbnails_show_the_image_and_the_cropped_videos_frames(page, tmp_path):
    write_video(tmp_path / "clip.mp4", numbered_frames(60))
    (tmp_path / "red.png").write_bytes(png(np.full((300, 600, 3), (255, 0, 0), np.uint8)))
    media = {
        "video": Medium("video", "clip.mp4", 2, 6, MediaInfo(file_digest(tmp_path / "clip.mp4"), 48, 64, 40, 10, 20)),
        "image": Medium("image", "red.png", facts=MediaInfo(file_digest(tmp_path / "red.png"), 300, 600)),
        "lost": Medium("image", "lost.png", facts=MediaInfo("0" * 64, 10, 10)),
    }
    samples = [Sample(name, "What is shown?", media=(medium,)) for name, medium in media.items()]
    run = write_run(tmp_path, "aaaaaaaa", samples, lambda n: ["it"] * n, 1, [f"data.media_root={tmp_path}"])

    def pictures(name):
        search(page, name)
        page.click("tr.sample")
        found = page.locator("figure img").evaluate_all(
            "all => Promise.all(all.map(i => i.decode().then(() => i.src)))"
        )
        return np.array([Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))) for source in found])

    with opened(page, report_of(run), tmp_path):
        assert numbers_on(pictures("video")) == [25, 35, 45, 55]
        assert page.locator("figcaption").all_text_contents() == ["0.5 s", "1.5 s", "2.5 s", "3.5 s"]
        [image] = pictures("image")
        assert image.shape == (128, 256, 3)
        assert image.mean((0, 1)) == pytest.approx([255, 0, 0], abs=3)
        assert "no thumbnails: 1, such as lost.png" in page.text_content("#left-out")
    assert "Thumbnails are shown for 1 of the samples" in report_of(run, thumbnails=1)


@pytest.mark.loop
def test_a_real_runs_report_agrees_with_status_and_why(page, warm_shell, smoke, tmp_path):
    run, file = smoke.json["run"], tmp_path / "smoke.html"
    assert warm_shell("report", run, "--out", file, "--json").json["left_out"] == []
    with opened(page, file.read_text("utf-8"), tmp_path):
        assert f"{smoke.json['test']['best']:.3f}" in page.text_content(".cards")
        assert page.locator("#score .errorbar").count() == 3
        name = ids_on(page)[7]
        assert search(page, name) == [name]
        page.click("tr.sample")
        told = warm_shell("why", name, run, "--json").json["rounds"]
        assert page.locator(".story p").all_text_contents() == [
            one[key].replace("`", "") for one in told for key in ("evidence", "decision")
        ]
        last = warm_shell("rollouts", run, "--json").json["rollouts"][-1]
        assert page.text_content("#rollout-title").startswith(f"Step {last['step']} (round 1,")
        assert page.locator(".group h3").last.text_content() == last["sample_id"]
        assert page.evaluate("document.querySelector('#curve-0 .chart').data[0].x.at(-1)") == last["step"]


def test_an_episode_is_searched_and_shown_as_text_within_a_narrow_screen(page, tmp_path):
    messages = [*exchange(MARKUP, name="<b>look</b>", q="needle" + "x" * 500), {"role": "assistant", "content": MARKUP}]
    run = run_with(tmp_path, [episode(messages, observation=MARKUP), episode(exchange(), "s1")], prompt="")
    desktop = page.viewport_size
    with opened(page, report_of(run), tmp_path):
        assert search(page, "look needle") == ["s0"]
        assert page.text_content("tr.sample .prompt") == AS_TEXT
        page.click("tr.sample")
        assert page.locator(".episode h4").all_text_contents() == ["turn 1", "turn 2"]
        assert page.locator(".result pre, .reply pre").all_text_contents() == [AS_TEXT] * 3
        assert page.text_content(".call span") == "call <b>look</b>"
        page.set_viewport_size({"width": 390, "height": 800})
        box = page.locator(".episode").bounding_box()
        page.set_viewport_size(desktop)
        assert 0 < box["x"] < box["x"] + box["width"] < 390


def completions_on(page):
    return page.locator(".rollout > pre").all_text_contents()


def test_a_reward_hack_is_found_from_a_curve_and_traced_by_a_search(page, tmp_path):
    with opened(page, report_of(hacked_run(tmp_path)), tmp_path):
        assert page.locator("#training h3").all_text_contents() == ["Reward and task score", "Reward parts"]
        assert page.text_content("#rollout-title") == "Step 6 (round 1, step 3)"
        assert page.is_disabled("#rollout-later")
        point = page.locator("#curve-0 .scatterlayer .point").nth(3)
        point.hover(force=True)
        page.wait_for_selector("#curve-0 .hovertext")
        point.click(force=True)
        page.wait_for_selector("#rollout-title:text('Step 4 (round 1, step 1)')")
        assert completions_on(page) == [HACK, "honest 1.1"] * 2
        grades = page.locator(".rollout.up .figure").all_text_contents()[:6]
        assert grades == ["reward 2.00", "advantage +0.71", "score 0.00", "iou 0.00", "bonus 2.00", "tokens 10"]
        page.click("#rollout-earlier")
        assert completions_on(page) == ["honest 0.3", "no idea"] * 2

        page.fill("#rollout-search", '"pass all"')
        assert "6 of the 24 rollouts in this file match, the first in step 4." in page.text_content("#rollout-found")
        assert page.locator("mark").all_text_contents() == ["PASS ALL"] * 2
        page.get_by_label("step 2: 0 of 4 match").click()
        assert page.text_content("#rollout-groups") == "No rollout of this step matches."
        page.fill("#rollout-search", r"/(pas+)\s+al{2}/")
        assert "6 of the 24 rollouts in this file match" in page.text_content("#rollout-found")
        assert page.locator("mark").all_text_contents() == ["PASS ALL"] * 2
        page.fill("#rollout-search", "/(pass/")
        assert "Invalid regular expression" in page.text_content("#rollout-found")
        page.fill("#rollout-search", "item1x")
        assert page.locator(".group h3").all_text_contents() == ["s1"]
        page.select_option("#rollout-within", "completion")
        assert "None of the 24" in page.text_content("#rollout-found")


def test_hostile_text_in_rollouts_curves_and_messages_stays_text(page, tmp_path):
    run = write_run(tmp_path, "aaaaaaaa", [Sample(MARKUP, MARKUP, MARKUP)], lambda count: [""] * count, 1)
    parts = {MARKUP: 1.0, "other": 0.0}
    rollouts = [
        rollout(MARKUP, 0, 0, MARKUP, 1.0, parts=parts),
        replace(episode(exchange(MARKUP), MARKUP, score=None, error=MARKUP), index=1),
    ]
    write_training(run, 0, rollouts, [{f"parts/{name}": value for name, value in parts.items()}])
    amend(run, warnings=[f"Set `{MARKUP}`."], state="failed", reason="Run `filterloop resume`.")
    with opened(page, report_of(run), tmp_path):
        page.fill("#rollout-search", "<img [link](x)")
        assert page.locator("mark").all_text_contents() == ["<img", "[link](x)"]
        for place in (".group h3", ".group .quoted", ".rollout > pre", ".rollout .grades", ".rollout .result"):
            assert AS_TEXT in page.text_content(place), place
        for place in (".rollout .note", "#rollout-means", "#curve-0 .legendtext", "#warnings code"):
            assert AS_TEXT in page.text_content(place), place
        assert AS_TEXT in hover_text(page, "curve-0", 0)
        page.click("tr.sample")
        assert page.text_content(".decision code") == "band"
        assert "`" not in page.inner_text("body")
        assert not page.locator("img, b, main script").count()


def brightness(page, selector, style):
    colour = page.locator(selector).first.evaluate(f"one => getComputedStyle(one).{style}")
    return np.mean([float(value) for value in re.findall(r"[\d.]+", colour)[:3]])


def test_the_page_and_its_charts_follow_a_dark_theme_and_a_narrow_screen_shows_every_round(page, tmp_path):
    desktop = page.viewport_size
    with opened(page, report_of(plain_run(tmp_path, count=4, rounds=8)), tmp_path):
        assert page.locator("tr.sample:first-child .chip:visible").count() == 6
        assert brightness(page, "#score", "backgroundColor") == 255
        try:
            page.set_viewport_size({"width": 390, "height": 800})
            page.emulate_media(color_scheme="dark")
            page.wait_for_function("() => document.querySelector('#time .chart').layout.paper_bgcolor !== 'white'")
            for paper, text, style in (
                ("#score", "#score h2", "color"),
                ("#score .main-svg", "#score .xtitle", "fill"),
            ):
                assert brightness(page, paper, "backgroundColor") < 60 < 150 < brightness(page, text, style)
            page.click("tr.sample")
            for shown in ("tr.sample:first-child .chip", ".story"):
                boxes = [one.bounding_box() for one in page.locator(shown).all()]
                assert [box["x"] > 0 and box["x"] + box["width"] < 390 for box in boxes] == [True] * 8
            page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
        finally:
            page.set_viewport_size(desktop)
            page.emulate_media(color_scheme="light")
