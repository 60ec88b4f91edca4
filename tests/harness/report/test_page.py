"""The report in real Chromium."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect
from transformers import AutoTokenizer

from harness import ReportSettings, Run, load_dataset
from harness.report.pages.directions import LAST_TOKENS
from harness.report.writer import write_report
from harness.runs.stored import Failure, StoredLabels
from probing import Probe
from probing.analysis.crossfit import held_out_probes
from tasks.base import Explanation
from tests.harness.report.pages import click, go, invented_forks, invented_run, opened

MARKUP = '</script><script>alert(1)</script><!--<script><img src=x onerror="alert(2)">$\\frac{$ &amp;'
# A busy machine can take longer than the default of five seconds to draw a page.
expect.set_options(timeout=60_000)


FOLDERS = {"run": "runs", "probe": "probes", "causal": "causal", "explain": "explain", "guard": "guards"}


@pytest.fixture(scope="module")
def report(study):
    """Of copies that all have one name, as in the README."""
    moved = [shutil.copytree(study / name, study.parent / folder / "hotpot") for name, folder in FOLDERS.items()]
    write_report([*moved, study / "ledger"], study.parent / "report.html")
    return study.parent / "report.html"


@pytest.mark.parametrize(("width", "theme"), [(1300, "light"), (390, "dark")])
def test_every_view_opens_quietly_and_fits_the_window(browser, report, width, theme):
    with opened(browser, report, width, color_scheme=theme) as page:
        assert page.locator(".result").count() == 9
        titles = set()
        for link in page.locator("nav a").all()[::-1]:
            go(page, link.get_attribute("href"))
            assert link.get_attribute("aria-current") == "true" and page.locator("section:visible").count() == 1
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            titles |= set(page.locator("figure:visible:has(svg path) text").all_text_contents())
        for is_dark in (theme == "dark", theme != "dark"):
            assert (page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))") < 50) == is_dark
            page.click("#theme")
    wanted = {"Label balance", "Layer by position", "K sweep", "AUROC by turn", "Calibration", "Erasure profile"}
    assert wanted | {"Target against controls", "Dose curve, layer 1", "The probe's lead", "By threshold"} <= titles


def test_every_link_leads_somewhere_and_folders_of_one_name_stay_apart(browser, report):
    with opened(browser, report) as page:
        links = set(page.locator("section .links a, td a").evaluate_all("links => links.map(link => link.hash)"))
        assert {
            "#traces?run=causal/hotpot/replay",
            "#traces?run=runs/hotpot",
            "#probe?name=guards/hotpot/correct",
        } < links
        for link in sorted(links):
            go(page, link)
            assert page.locator("#lacking").is_hidden(), link
        for _ in range(2):  # The second time the address stays as it is.
            go(page, "#causal?name=causal/hotpot")
        assert "along the weights of the probe study/probe, at layer" in page.inner_text(".reason:visible")


def test_the_ledger_links_its_rows_and_sets_failures_apart(browser, report):
    with opened(browser, report, 390, "#ledger?name=ledger") as page:
        assert "0 of 0" not in page.inner_text("section:visible") and "float32" in page.inner_text("tr.bad:visible")
        assert page.locator("section:visible tr a").last.get_attribute("href") == "#causal?name=causal/hotpot"
        table = page.locator(".table > div:visible")
        assert table.get_attribute("data-more") == "right"
        table.evaluate("table => table.scrollTo(9999, 0)")
        expect(table).to_have_attribute("data-more", "")
        click(page, "tr.bad a")
        assert page.inner_text("h1:visible").startswith("The claim failed on")


def test_a_figure_is_saved_with_its_title(browser, report):
    with opened(browser, report, address="#guard?name=guards/hotpot") as page:
        with page.expect_download() as saved:
            page.click("figure:visible button")
        texts = set(ElementTree.parse(saved.value.path()).getroot().itertext())
    assert saved.value.suggested_filename == "guards-hotpot-tokens-saved-against-successes-lost.svg"
    assert {"Tokens saved against successes lost", "guards/hotpot"} < texts


def test_tokens_are_coloured_by_their_own_projections(browser, report, study, model_folder):
    highest = json.loads((study / "explain/explain.json").read_text())["highest"][0]
    ids = Run(study / "run").trace(highest["trace_id"]).trace.token_ids
    with opened(browser, report, address="#explain?name=explain/hotpot") as page:
        assert f"highest at «{highest['token'].strip()}" in page.inner_text("h1:visible")
        click(page, "td a")
        assert page.text_content(".picked.high").replace("↵", "") == highest["token"]
        assert f"token {highest['token_index']}: projection {highest['projection']:.4g}," in page.inner_text(".readout")
        text = "".join(page.locator(".passages pre").all_text_contents()).replace("↵", "")
    assert text == AutoTokenizer.from_pretrained(model_folder).decode(ids[-LAST_TOKENS:])


def test_an_address_holds_the_whole_state_and_nothing_stands_in_for_what_it_names(browser, report):
    def shown():
        return [page.inner_text(part) for part in ("#run-notes", "#rows", "#trace")]

    with opened(browser, report, address="#traces?run=runs/hotpot") as page:
        for id, value in {"probe": "guards/hotpot/correct", "label": "correct:false", "order": "low"}.items():
            page.select_option(f"#{id}", value)
        page.fill("#search", "double")
        click(page, "#rows a:nth-child(3)")
        before = shown()
        assert "by guards/hotpot/correct" in before[0] and page.inner_text("#count") == "6 of 12 traces"
        page.reload()
        assert shown() == before
        for key in ("probe", "trace", "label"):
            go(page, f"#traces?run=runs/hotpot&{key}=gone")
            assert f"has no {key} gone" in page.inner_text("#lacking") and page.locator("#traces").is_hidden()


def test_marks_are_the_captured_tokens_and_scores_are_held_out(browser, report, study, model_folder):
    run = Run(study / "run")
    stand_ins = held_out_probes(Probe.load(study / "probe"), load_dataset(run.path))
    stored, tokenizer = run.trace(run.ids()[5]), AutoTokenizer.from_pretrained(model_folder)
    indices = sorted({mark.token_index for mark in stored.trace.marks})
    probe = stand_ins[stored.instance_id]
    with opened(browser, report, address=f"#traces?run=runs/hotpot&order=mistakes&trace={stored.id}") as page:
        marks = page.locator("#trace mark").evaluate_all("marks => marks.map(m => [m.title, m.textContent])")
        shown = [float(text) for text in page.locator(".spark b").all_inner_texts()]
        read = page.locator(".spark .soft").all_inner_texts()
        assert f"by probes/hotpot, which reads layer {probe.site.layer}" in page.inner_text("#run-notes")
        truths = [text.startswith("✓") for text in page.locator("#rows .badge:first-child").all_inner_texts()]
        scores = [float(text.split()[1]) for text in page.locator("#rows .score").all_inner_texts()]
    errors = [round(abs(truth - score), 2) for truth, score in zip(truths, scores, strict=True)]
    assert len(errors) == 12 and errors == sorted(errors, reverse=True)
    spelt = [tokenizer.decode(stored.trace.token_ids[index]).replace("\n", "↵") for index in indices]
    assert marks == [[f"token {index}", text] for index, text in zip(indices, spelt, strict=True)]
    layer = run.activations(stored.id).layers[probe.site.layer]
    rows = [indices.index(mark.token_index) for mark in stored.trace.marks if mark.position == probe.site.position]
    expected = [probe.probabilities(layer[rows[: turn + 1]].astype("float32").mean(0)) for turn in range(3)]
    assert shown == pytest.approx(expected, abs=0.006) and read == [f"token {indices[row]}" for row in rows]


def test_an_arm_is_shown_beside_its_parent_from_the_first_token_that_differs(browser, report, study):
    sweep = Run(study / "causal/replay")
    arm = sweep.trace(sweep.ids()[1])
    pairs = zip(arm.trace.token_ids, Run(study / "run").trace(arm.replay.parent_id).trace.token_ids, strict=False)
    first = [ours == theirs for ours, theirs in pairs].index(False)
    with opened(browser, report) as page:
        go(page, f"#traces?run=causal/hotpot/replay&trace={arm.id}")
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
    monkeypatch.setattr("harness.report.document.TEXT_BUDGET", 40_000)
    write_report(invented_run(tmp_path / "run", 2, turns=100, text=f"head {'x' * 9000} tail"), tmp_path / "r.html")
    assert (tmp_path / "r.html").stat().st_size < 120_000
    with opened(browser, tmp_path / "r.html") as page:
        go(page, "#traces")
        for text in ("80 turns left out", "Turn 99", "characters left out", "x tail"):
            expect(page.locator("#trace")).to_contain_text(text)
        assert page.text_content(".added") == f"+head {'x' * 9000} tail\n"
        assert "down" in page.locator(".grading pre").get_attribute("data-more")


def test_a_probe_of_another_model_scores_nothing(browser, study, tmp_path):
    manifest = shutil.copytree(study / "run", tmp_path / "run") / "manifest.json"
    values = json.loads(manifest.read_text())
    values["environment"]["weights"] = "other"
    manifest.write_text(json.dumps(values))
    write_report([tmp_path / "run", study / "probe"], tmp_path / "r.html")
    with opened(browser, tmp_path / "r.html") as page:
        go(page, "#traces")
        expect(page.locator("#run-notes")).to_contain_text("Not scored by probe: weights")
        assert page.locator(".score").count() == 0 and "Calibration" not in page.locator("svg text").all_text_contents()


@pytest.fixture(scope="module")
def invented(tmp_path_factory):
    """Runs whose outcomes are planted. The one that was forked has moved since."""
    folder = tmp_path_factory.mktemp("invented")
    run = invented_run(folder / "old", 18, text="\x1b[1;31mred\x1b(B\x1b[m")
    # Every push loses six of the nine successes.
    arms = [("direction", 0.0), ("direction", 2.0), ("random_dense_0", 2.0)]
    pushed = [(n, name, alpha, 0, n % 2 == 0 and (n >= 12 or not alpha)) for n in range(18) for name, alpha in arms]
    invented_forks(run, folder / "replay", pushed, alpha=(2,), direction="vectors/calm.npy")
    again = [(1, f"turn_{turn}_{attempt}", 0.0, turn, not turn) for turn in (0, 1) for attempt in range(5)]
    invented_forks(run, folder / "resampled", again, turn="all")
    run.rename(folder / "a")
    run = Run(invented_run(folder / "b", 18))
    run.write_manifest(run.manifest.model_copy(update={"main_label": "solved"}))
    why = Explanation(reason="wrong_answer", expected="Io", log="\x1b[32mlog\x1b[0m")
    for id in run.ids():
        run.write_labels(id, StoredLabels(task={"patch_generated": True, "solved": False}, grading=why))
    run.write_labels(id, StoredLabels())
    run.write_failure(id, Failure(stage="grading", message="the grader crashed", traceback=""))
    write_report(folder, folder / "r.html", ReportSettings(compare=True))
    return folder / "r.html"


def test_each_page_leads_with_what_was_planted(browser, invented):
    top = invented.parent.name
    with opened(browser, invented) as page:
        assert page.locator(".result h2").all_inner_texts() == [
            f"solved is 0.529 lower in {top}/b than in {top}/a",
            "solved is true of 9 of 18 traces (50%)",
            "solved is true of 0 of 17 traces (0%)",
            "Steering lowered solved by 0.33, and a random direction did as much",
            "Lost in turn 0: the chance fell from 1.00 to 0.00",
        ]
        assert "along the direction in vectors/calm.npy, at layer 0" in page.inner_text("#overview")


def test_an_arm_shows_and_links_its_parent_and_those_that_departed_can_be_listed(browser, invented):
    top = invented.parent.name
    with opened(browser, invented, address=f"#replay?name={top}/replay") as page:
        click(page, "text=Only those that departed")
        assert page.inner_text("#count") == "12 of 54 traces"
        outcomes = page.locator(".relative .badge:is(.good, .bad)").all_inner_texts()
        assert outcomes == ["✓ solved", "✓ solved", "✗ solved"]
        click(page, ".relatives a:text('Its parent')")
        assert page.input_value("#run") == f"{top}/a" and "Question 0?" in page.inner_text(".asked")
        assert page.locator(".block:has(> .soft:text-is('result')) pre").all_text_contents() == ["red", "red"]


def test_the_list_shows_the_main_label_and_a_trace_why_it_failed(browser, invented):
    with opened(browser, invented, address=f"#traces?run={invented.parent.name}/b") as page:
        assert (page.locator("#rows .good").count(), page.locator("#rows .bad").count()) == (0, 17)
        assert page.locator(".grading :is(h2, .expected pre, details pre)").all_text_contents() == [
            "Grading: wrong answer",
            "Io",
            "log",
        ]
        page.select_option("#grading", "error")
        assert "solved unknown" in page.inner_text("#rows") and "the grader crashed" in page.inner_text(".grading")
