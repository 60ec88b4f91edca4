"""What a reader sees first, and what waits behind --verbose."""

from types import SimpleNamespace

import pytest

from harness import RunSettings, load_dataset, run_task, summarize
from harness.cli.progress import ProgressLog
from probing import ProbeSettings, analyse
from tests import synthetic
from tests.test_docs import COMMANDS


@pytest.fixture(scope="module")
def run(tmp_path_factory, model_folder):
    path = tmp_path_factory.mktemp("terminal") / "run"
    run_task("hotpotqa", path, RunSettings(model=model_folder, data="synthetic", limit=2, agent="oracle", layers=[1]))
    return path


def test_a_probes_verdict_comes_first_with_its_baselines():
    report = analyse(synthetic.planted(1, 80, 32, 2, auroc=0.99), ProbeSettings(label="y", k=(5,), permutations=19))
    assert str(report).startswith("Verdict: signal.") and "baselines" in str(report)
    assert report.verbose.startswith(str(report)) and "AUROC of top-K probes" in report.verbose.removeprefix(
        str(report)
    )


def test_labels_that_say_nothing_get_no_row(run, cli):
    brief, full = cli("show", run), cli("show", run, "--verbose")
    assert "answer_correct = true" in brief and "Missing throughout: has_think_v1" not in full
    assert "\n  answer_correct " not in brief and "\n  answer_correct " in full


def test_worked_examples_are_folded(run, cli):
    brief, full = cli("show", run, "synthetic-0-0"), cli("show", run, "synthetic-0-0", "--verbose")
    assert (brief.count("Question: "), full.count("Question: ")) == (1, 4) and "12 messages" in brief


def test_equal_runs_are_said_to_be_equal_first(run, cli):
    brief = cli("compare", run, run)
    assert brief.startswith("No label or measure is shown to differ") and "\nfinished " not in brief
    assert "\nfinished " in cli("compare", run, run, "--verbose")


def test_a_notebook_shows_what_the_command_prints(run):
    shown, summary = [], summarize(run)
    for result in (summary, RunSettings(model="m")):
        result._repr_pretty_(SimpleNamespace(text=shown.append), False)
    assert shown[0] == str(summary) and shown[1].startswith("RunSettings(")
    assert len(repr(load_dataset(run))) < 300


def test_help_lists_every_command_under_a_job(cli):
    text = cli("--help")
    assert all(f"\n  {name.split()[0]} " in text for name in COMMANDS)
    assert text.index("Make a run:") < text.index("  capture ") < text.index("Find a direction:")


def test_a_log_gives_the_rate_and_time_left_of_what_this_command_did(capsys):
    times = iter([0, 30, 35, 80, 81, 130, 131])
    log = ProgressLog("Traces", lambda: next(times))
    for done in (800, 801, 900, 901, 1000, 1000):
        log(done, 1000)
    assert capsys.readouterr().err.splitlines() == [
        "Traces: 800/1000",
        "Traces: 900/1000, 2.0 a second, about 0:00:50 left",
        "Traces: 1000/1000, 2.0 a second",
    ]
