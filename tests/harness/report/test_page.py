"""The report in real Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect
from transformers import AutoTokenizer

from harness import Run
from harness.report.writer import write_report
from probing import Probe
from tests.harness.report.pages import invented_run, opened

MARKUP = '</script><script>alert(1)</script><!--<script><img src=x onerror="alert(2)">$\\frac{$ &amp;'
# A busy machine can take longer than the default of five seconds to draw a page.
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def report(study):
    write_report(study, study.parent / "report.html")
    return study.parent / "report.html"


def show_trace(page, address):
    """Returns once the page's own listener, which was added first, has drawn the trace."""
    script = "hash => new Promise(done => { addEventListener('hashchange', () => done()); location.hash = hash; })"
    page.evaluate(script, f"traces/{address}")


@pytest.mark.parametrize("width", [1300, 390])
def test_every_view_opens_quietly_and_fits_the_window(browser, report, width):
    with opened(browser, report, width) as page:
        assert page.locator(".result").count() == 5
        titles = set()
        for link in page.locator("nav a").all():
            link.click()
            expect(page.locator(link.get_attribute("href"))).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            titles |= set(page.locator("figure:visible:has(svg path) h2").all_inner_texts())
    wanted = {"Label balance", "Layer by position", "K sweep", "AUROC by turn", "Calibration", "Erasure profile"}
    assert wanted | {"Target against controls", "Dose curve, layer 1"} <= titles


def test_marks_are_the_captured_tokens_and_scores_are_the_probes(browser, report, study, model_folder):
    run, probe = Run(study / "run"), Probe.load(study / "probe")
    stored, tokenizer = run.trace(run.ids()[5]), AutoTokenizer.from_pretrained(model_folder)
    indices = sorted({mark.token_index for mark in stored.trace.marks})
    with opened(browser, report) as page:
        show_trace(page, "1/5")
        marks = page.locator("#trace mark").evaluate_all("marks => marks.map(m => [m.title, m.textContent])")
        shown = [float(text) for text in page.locator(".spark b").all_inner_texts()]
        expect(page.locator("#trace")).to_contain_text("was in the probe's training set")
    spelt = [tokenizer.decode(stored.trace.token_ids[index]).replace("\n", "↵") for index in indices]
    assert marks == [[f"token {index}", text] for index, text in zip(indices, spelt, strict=True)]
    layer = run.activations(stored.id).layers[probe.site.layer]
    rows = [indices.index(mark.token_index) for mark in stored.trace.marks if mark.position == probe.site.position]
    expected = [probe.probabilities(layer[rows[: turn + 1]].astype("float32").mean(0)) for turn in range(3)]
    assert shown == pytest.approx(expected, abs=0.006)


def test_an_arm_is_shown_beside_its_parent_from_the_first_token_that_differs(browser, report, study):
    sweep = Run(study / "causal/replay")
    arm = sweep.trace(sweep.ids()[1])
    pairs = zip(arm.trace.token_ids, Run(study / "run").trace(arm.replay.parent_id).trace.token_ids, strict=False)
    first = [ours == theirs for ours, theirs in pairs].index(False)
    with opened(browser, report) as page:
        show_trace(page, "0/1")
        card = page.locator(".comparison", has_text=f"Departs from its parent at token {first},")
        theirs, ours = card.locator(".fork").all_text_contents()
        assert theirs != ours
        expect(page.locator(".comparison").first).to_contain_text("unsteered arm")


def test_filters_combine(browser, tmp_path):
    write_report(invented_run(tmp_path / "run", 240), tmp_path / "r.html")
    with opened(browser, tmp_path / "r.html") as page:
        page.click("nav >> text=Traces")
        page.click("text=Show more")
        expect(page.locator("#rows a")).to_have_count(240)
        for id, choice, count in (
            ("label", "solved: false", 120),
            ("stop", "turn_limit", 60),
            ("group", "0 plain", 20),
        ):
            page.select_option(f"#{id}", label=choice)
            expect(page.locator("#rows a")).to_have_count(count)
        page.fill("#search", "QUESTION 15?")
        expect(page.locator("#count")).to_have_text("1 of 240 traces")
        expect(page.locator(".asked")).to_contain_text("Question 15?")
        page.fill("#search", "nowhere")
        expect(page.locator("#trace")).to_have_text("No trace matches.")


def test_markup_stays_text_also_in_figures(browser, tmp_path):
    label = "$\\frac{$</text><script>"
    run = invented_run(tmp_path / "<b>run", 2, text=MARKUP, label=label)
    stored = Run(run).file("traces", Run(run).ids()[1])
    stored.write_text(stored.read_text().replace("Question 1", "Question \\ud800"))
    write_report(run, tmp_path / "r.html")
    with opened(browser, tmp_path / "r.html") as page:
        assert label in page.locator("svg text").all_text_contents()
        page.click("nav >> text=Traces")
        expect(page.locator(".asked")).to_have_text(f"Question 0? {MARKUP}")
        assert page.locator(".turn pre").all_text_contents().count(MARKUP) == 8
        assert page.locator("main script, nav b, img").count() == 0
        expect(page.locator("#run-notes")).to_contain_text("tokenizer was not at hand")


def test_long_traces_lose_their_middles_and_say_so(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.report.writer.TEXT_BUDGET", 40_000)
    write_report(invented_run(tmp_path / "run", 2, turns=100, text=f"head {'x' * 9000} tail"), tmp_path / "r.html")
    assert (tmp_path / "r.html").stat().st_size < 120_000
    with opened(browser, tmp_path / "r.html") as page:
        show_trace(page, "0/0")
        for text in ("80 turns left out", "Turn 99", "characters left out", "x tail"):
            expect(page.locator("#trace")).to_contain_text(text)


def test_a_probe_of_another_model_scores_nothing(browser, study, tmp_path):
    manifest = shutil.copytree(study / "run", tmp_path / "run") / "manifest.json"
    values = json.loads(manifest.read_text())
    values["environment"]["weights"] = "other"
    manifest.write_text(json.dumps(values))
    write_report([tmp_path / "run", study / "probe"], tmp_path / "r.html")
    with opened(browser, tmp_path / "r.html") as page:
        show_trace(page, "0/0")
        expect(page.locator("#run-notes")).to_contain_text("Not scored by probe: weights")
        assert page.locator(".score").count() == 0 and "Calibration" not in page.locator("h2").all_text_contents()
