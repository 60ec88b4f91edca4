"""What the pages say where a wrong sentence would be quoted."""

import json
import shutil
from math import nan
from pathlib import Path

import pytest

from harness import Run
from harness.report.caveats import WARNINGS, probe_warnings
from harness.report.contents import Contents
from harness.report.pages.guards import guard_section
from harness.report.pages.ledgers import _check_row
from harness.report.scores import Scorer
from harness.runs.chances import success_label
from harness.runs.stored import StoredLabels
from harness.steering.effects import headline, largest_changes
from probing import Probe
from probing.claims.criteria import check
from probing.steering.doses import Comparison, Dose, Interval
from tasks.hotpotqa import HotpotQA
from tests.harness.report.pages import invented_run
from tests.released import unpack


def dose(**measures):
    """Each is a mean, its standard error, and the random directions' means."""
    compared = {
        name: Comparison(direction=Interval(mean=mean, low=None, high=None, error=error, instances=99), random=random)
        for name, (mean, error, *random) in measures.items()
    }
    return Dose(alpha=1, norms=None, applied=True, measures=compared, by_label={}, temperature=None)


@pytest.mark.parametrize(
    ("doses", "said"),
    [
        ([dose(label_won=(0.5, 0.1, 0.1, -0.6))], "raised won by 0.50, more than the 2 random directions tried"),
        ([dose(label_won=(-0.33, 0.1, -0.3))], "lowered won by 0.33, not clearly more than random directions did"),
        ([dose(label_won=(0.21, 0.1, 0))] * 4, "won rose by 0.21, which may be noise"),
        (
            [dose(label_won=(-0.1, 0.1, 0), degenerate=(0.8, 0.1, 0))],
            "raised the share of traces with broken output by 0.80",
        ),
        ([dose(label_won=(0, 0, 0), diverged=(0.5, 0.1, 0.4))], "(random directions: 40%), but not the mean of won"),
        ([dose(diverged=(0, 0, 0.4))], "Steering changed no reply"),
        ([], "No steered arm can be read"),
    ],
)
def test_a_replay_claims_no_more_than_it_shows(doses, said):
    assert said in headline(largest_changes(doses), "won")


def test_a_probe_keeps_its_warnings_without_its_run_and_an_older_one_says_what_it_lacks(study):
    def warnings(**changes):
        card = probe.card.model_copy(update={"origin": probe.card.origin.model_copy(update=changes)})
        return probe_warnings(Probe(card, probe.tensors))

    probe = Probe.load(study / "probe")
    assert warnings(datasets=("gone",)) == warnings(caveats=None) == [WARNINGS["forced"]]
    assert warnings(datasets=("gone",), caveats=None) == [WARNINGS["unknown"]]


def test_without_a_stand_in_a_training_instance_has_no_score(study):
    run = Run(study / "run")
    assert Scorer(Probe.load(study / "probe"), []).by_turn((run, next(run.traces())), None) == []


def test_an_older_swebench_run_is_judged_by_resolved(tmp_path):
    run = Run(invented_run(tmp_path, 1))
    run.write_labels(run.ids()[0], StoredLabels(task={"patch_generated": True, "resolved": False}))
    settings = dict.fromkeys(("command_seconds", "grader_network", "remove_images"))
    run.write_manifest(run.manifest.model_copy(update={"task_settings": settings}))
    assert success_label(run) == "resolved"


def test_a_check_that_cannot_be_computed_says_so():
    assert "nan" not in " ".join(map(str, _check_row(check("halved", "margin", nan, ">=", nan))))


def test_a_guard_gives_its_own_figures_until_it_is_changed(study, tmp_path):
    savings = json.loads((study / "guard/savings.json").read_text())["savings"]
    said = guard_section("guard", study / "guard", Contents([], 0)).headline
    assert f"saves {savings['tokens_saved']:.0%}" in said and f"{savings['stopped_successes']['hits']} of 6" in said
    file = Path(shutil.copytree(study / "guard", tmp_path / "guard"), "guard.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"skip_below": 0.1}))
    assert "has not been measured" in guard_section("guard", file.parent, Contents([], 0)).headline


def test_a_released_guard_keeps_its_curve_and_says_what_it_lacks(tmp_path):
    page = guard_section("guard", unpack(tmp_path) / "guard", Contents([], 0))
    assert page.headline.startswith("At a threshold of 0.25") and len(page.charts) == 2
    assert "no intervals" in page.notes[-1]


def test_hotpotqa_says_why_an_answer_failed_and_what_was_expected():
    task = HotpotQA(HotpotQA.Settings(data="synthetic"))
    asked = task.instances()[0]
    found = [task.grade(asked, given).explanation for given in ({"answer": asked.answer}, {"answer": "?"}, {})]
    assert [why.reason for why in found] == ["passed", "wrong_answer", "no_answer"]
    assert {why.expected for why in found} == {asked.answer}
