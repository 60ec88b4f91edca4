import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness import Run
from harness.studies.probes import load_analysis
from probing import Probe
from tests.harness.report.pages import invented_run


def test_figures_are_saved_and_no_model_library_is_imported(study, tmp_path, cli):
    program = (
        "import sys; from harness.cli import app; app(sys.argv[1:], standalone_mode=False); "
        "sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    )
    arguments = ["report", study / "run", "--out", tmp_path / "r.html"]
    assert subprocess.run([sys.executable, "-c", program, *arguments, "--figures", tmp_path]).returncode == 0
    assert [ElementTree.parse(file).getroot().tag[-3:] for file in tmp_path.glob("*.svg")] == ["svg", "svg"]
    written = cli(*arguments, "--figures", tmp_path, "--figure-format", "pdf", "--traces", 5, "--json")
    assert [Path(file).read_bytes()[:4] for file in written["figures"]] == [b"%PDF", b"%PDF"]
    assert written["traces"] == 5 and "The first 5 of 12 traces" in (tmp_path / "r.html").read_text()


def test_nothing_but_a_report_is_overwritten(tmp_path, cli):
    run = invented_run(tmp_path / "run", 1)
    (tmp_path / "mine.html").write_text("mine")
    assert "did not write it as a report" in cli("report", run, "--out", tmp_path / "mine.html", code=2)
    assert ".html" in cli("report", run, "--out", run / "manifest.json", code=2)
    assert "holds no run" in cli("report", run / "labels", "--out", tmp_path / "r.html", code=2)
    assert "needs two runs" in cli("report", run, "--compare", "--out", tmp_path / "r.html", code=2)
    assert "does not exist" in cli("report", tmp_path / "typo", "--out", tmp_path / "r.html", code=2)
    cli("report", run, "--out", tmp_path / "r.html")
    earlier = (tmp_path / "r.html").read_bytes()
    next((run / "traces").iterdir()).write_text("{")
    assert "is damaged" in cli("report", run, "--out", tmp_path / "r.html", code=2)
    assert (tmp_path / "r.html").read_bytes() == earlier and (tmp_path / "mine.html").read_text() == "mine"


def test_runs_of_one_name_stay_apart_and_one_run_counts_once(tmp_path, cli):
    first, second = invented_run(tmp_path / "a/run", 1), invented_run(tmp_path / "b/run", 2)
    written = cli("report", first, second, first / "manifest.json", "--out", tmp_path / "r.html", "--json")
    assert (written["sections"], written["traces"]) == (["a/run", "b/run"], 3)


@pytest.mark.parametrize("name", ["run", "causal/replay"])
@pytest.mark.parametrize("kept", [0, 1, 3])
def test_a_run_that_is_still_going_can_be_read(study, tmp_path, cli, name, kept):
    with Run.writing(shutil.copytree(study / name, tmp_path / "run")) as run:
        for id in run.ids()[kept:]:
            run.file("traces", id).unlink()
        assert cli("show", run.path, "--json")["traces"] == kept
        cli("report", run.path, "--out", tmp_path / "r.html")
    assert "incomplete" in (tmp_path / "r.html").read_text()


def test_the_sweep_of_a_replaced_probe_is_not_shown(study, tmp_path):
    probe = Probe.load(study / "probe")
    assert load_analysis(study / "probe", probe).best == probe.card.metrics
    card = probe.card.model_copy(update={"metrics": probe.card.metrics.model_copy(update={"k": 99})})
    assert load_analysis(study / "probe", Probe(card, probe.tensors)) is None


def test_show_prints_a_trace_as_inert_text(tmp_path, cli):
    run = invented_run(tmp_path / "run", 12, text="[bold]\x1b[2J")
    text = cli("show", run, "n1")
    assert "Question 1? [bold]\\x1b[2J" in text and "pre_tool at 1" in text and "solved = false" in text
    assert cli("show", run, "n11-", "--json")["stored"]["instance_id"] == "n11"
    assert "12 traces match" in cli("show", run, "n", code=2)
    assert "no stored trace" in cli("show", run, "../manifest", code=2)
