"""A probe of a tool-using run, taken on to graded outcomes."""

import pytest

from harness import Run, load_dataset, run_task
from harness.cli.demo import steer_briefly
from harness.steering.causal.experiment import run_causal
from harness.steering.causal.settings import CausalSettings
from probing import ProbeSettings, analyse, train_probe
from tests.harness.doubling import Doubling


@pytest.fixture(scope="module")
def probed(tmp_path_factory, settings):
    path = tmp_path_factory.mktemp("probed") / "run"
    run_task(Doubling(Doubling.Settings(count=12)), path, settings(max_turns=3, max_new_tokens=2))
    wanted = ProbeSettings(label="correct", k=(5,), positions=("pre_tool",), permutations=19)
    return path, analyse(load_dataset(path), wanted)


def test_the_outcome_is_compared_at_depth_episode(probed, tmp_path):
    path, report = probed
    train_probe(load_dataset(path), report).save(tmp_path / "probe")
    settings = CausalSettings(probe=tmp_path / "probe", depth="episode", alpha=(0.5, 1.5), limit=2, occurrence=-1)
    result = run_causal(path, tmp_path / "causal", settings)
    assert result.outcome_measured and result.verdict == "inconclusive"
    assert set(result.sweep.doses[0].by_label) == {"true", "false"}
    # The model took over from the oracle, and cannot answer in two tokens.
    sweep = Run(tmp_path / "causal/replay")
    assert {sweep.labels(id).merged["correct"] for id in sweep.ids()} == {False}


def test_tokens_that_a_grammar_holds_are_no_template_lock(settings, tmp_path):
    run_task(Doubling(Doubling.Settings(count=6)), tmp_path / "run", settings(constrain=True, max_turns=1))
    site = {"kind": "random_dense", "layer": 1, "position": "pre_tool", "device": "cpu"}
    result = run_causal(tmp_path / "run", tmp_path / "out", CausalSettings(**site, alpha=(0.5, 1.5), max_new_tokens=1))
    assert result.verdict == "inconclusive" and "--constrain" in result.reason, str(result)


def test_the_demo_steers_along_its_probe(probed):
    path, report = probed
    summary = steer_briefly(path, report)
    assert (summary.layers, summary.parents, summary.departures) == ((report.best.layer,), 3, ())
    assert [dose.alpha for dose in summary.doses] == [-0.3, 0.3]
