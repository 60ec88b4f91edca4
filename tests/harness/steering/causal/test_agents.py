"""A probe of a tool-using run, taken on to graded outcomes."""

import pytest

from agents.errors import UserError
from harness import ReplaySettings, Run, audit_run, load_dataset, replay_run, run_task, summarize_replay
from harness.report.contents import Contents
from harness.report.pages.steering import causal_section
from harness.steering.causal.experiment import run_causal
from harness.steering.causal.question import Question
from harness.steering.causal.settings import CausalSettings
from harness.steering.measures import BinaryLabel
from probing import ProbeSettings, analyse, train_probe
from tests.harness.doubling import Doubling


@pytest.fixture(scope="module")
def probed(tmp_path_factory, settings):
    path = tmp_path_factory.mktemp("probed") / "run"
    run_task(Doubling(Doubling.Settings(count=12)), path, settings(max_turns=3, max_new_tokens=2))
    wanted = ProbeSettings(label="correct", k=(5,), positions=("pre_tool",), permutations=19)
    return path, analyse(load_dataset(path), wanted)


@pytest.fixture
def probe(probed, tmp_path):
    def train(label, position="pre_tool", **changes):
        wanted = ProbeSettings(label=label, k=(5,), positions=(position,), permutations=19, **changes)
        train_probe(dataset := load_dataset(probed[0]), analyse(dataset, wanted)).save(tmp_path / label)
        return tmp_path / label

    return train


def test_with_no_flags_the_label_is_tested_from_before_it_is_decided(probed, probe, tmp_path):
    settings = CausalSettings(probe=probe("correct", "turn_end"), alpha=(0.5, 1.5), limit=2)
    result = run_causal(probed[0], tmp_path / "causal", settings)
    assert (result.sweep.depth, result.sweep.position, result.outcome_measured) == ("episode", "last_prompt", True)
    assert result.verdict == "inconclusive" and set(result.sweep.doses[0].by_label) == {"true", "false"}
    # The model took over from the oracle, and cannot answer in two tokens.
    assert result.base_rate.mean == 0 and "rate unsteered is 0.00" in " ".join(str(result).split())
    page = causal_section("causal", result, Run(tmp_path / "causal/replay"), Contents([], 0))
    assert any("At the floor" in note and "label_correct" in note for note in page.notes)
    assert page.tiles["correct, unsteered"].startswith("0.00 [")


@pytest.mark.parametrize(
    ("label", "given", "found", "outcome"),
    [
        ("tool_ok", {}, {"depth": "episode", "position": None, "max_calls": 1}, "label_tool_ok"),
        ("correct", {"occurrence": -1}, {"depth": "episode", "position": None}, "label_correct"),
        ("correct", {"steer": "once"}, {"depth": "episode", "position": None}, "label_correct"),
        ("correct", {"target": "double"}, {"depth": "turn", "position": None, "max_new_tokens": 16}, None),
        ("correct", {"label": "has_think_v1"}, {"position": "last_prompt", "max_new_tokens": 16}, "label_has_think_v1"),
        ("correct", {"label": "think_closed"}, {"depth": "turn", "max_new_tokens": 2064}, "label_think_closed"),
        ("correct", {"label": "mine"}, {"depth": "turn"}, None),
    ],
)
def test_the_depth_and_the_fork_follow_from_the_label(probed, probe, label, given, found, outcome):
    question = Question.of(Run(probed[0]), CausalSettings(probe=probe(label), **given)).with_defaults()
    assert question.settings.model_dump(include=set(found)) == found and question.outcome == outcome
    assert bool(question.obstacle) == (outcome is None)


@pytest.mark.parametrize(
    ("label", "site", "rate"),
    [
        (BinaryLabel("tool_ok"), {"max_calls": 1}, 0),
        (BinaryLabel("tool_ok"), {"max_calls": 1, "turn": 1}, 1),
        (BinaryLabel("size", threshold=3), {}, 0.25),
    ],
)
def test_a_label_of_calls_or_a_number_is_compared_as_true_or_false(finished_run, tmp_path, label, site, rate):
    direction = {"kind": "random_dense", "layer": 1, "position": "pre_tool", "device": "cpu"}
    replay_run(finished_run, tmp_path, ReplaySettings(**direction, **site, alpha=1, controls=1, limit=4))
    summary = summarize_replay(tmp_path, tested=label)
    assert summary.base_rates[f"label_{label.name}"].mean == rate
    assert ("label_correct" in summary.base_rates) == (not site) and audit_run(tmp_path).sound
    assert {len(stored.trace.turns) for stored in Run(tmp_path).traces()} == {site.get("turn", 0) + 1 if site else 3}


def test_a_number_without_a_threshold_is_refused(finished_run, tmp_path, no_model):
    settings = CausalSettings(kind="random_dense", layer=1, position="pre_tool", label="size")
    with pytest.raises(UserError, match="size is a number"):
        run_causal(finished_run, tmp_path, settings)


def test_an_arm_that_runs_on_is_broken_and_has_no_outcome(finished_run, tmp_path):
    site = {"kind": "random_dense", "layer": 1, "position": "last_prompt", "device": "cpu", "take_over": True}
    summary = replay_run(
        finished_run, tmp_path, ReplaySettings(**site, alpha=1, controls=1, limit=1, max_reply_tokens=5)
    )
    assert summary.overlong == 3 and "label_correct" not in summary.doses[0].measures
    for stored in (run := Run(tmp_path)).traces():
        [turn], labels = stored.trace.turns, run.labels(stored.id).merged
        assert turn.end - turn.start == 5 and labels["degenerate"] and labels["finished"] is None


def test_tokens_that_a_grammar_holds_are_no_template_lock(settings, tmp_path):
    run_task(Doubling(Doubling.Settings(count=6)), tmp_path / "run", settings(constrain=True, max_turns=1))
    site = {"kind": "random_dense", "layer": 1, "position": "pre_tool", "device": "cpu"}
    result = run_causal(tmp_path / "run", tmp_path / "out", CausalSettings(**site, alpha=(0.5, 1.5), max_new_tokens=1))
    assert result.verdict == "inconclusive" and "--constrain" in result.reason, str(result)
