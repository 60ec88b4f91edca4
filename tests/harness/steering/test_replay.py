"""Replays through the real engine, against stored traces and against plain forward passes with hooks."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file
from transformers import AutoTokenizer

from agents.errors import UserError
from agents.trace import Position
from harness import AuditSettings, Run, audit_run, export_run, grade_run, label_run, load_dataset, run_task, summarize
from harness.engine import load_model
from harness.runs.replay_settings import ReplaySettings
from harness.steering.replay import Replay, replay_run
from tests.docker_support import containers, derived_image, needs_docker
from tests.harness.directions import UNIT
from tests.harness.doubling import Doubling
from tests.plain import assert_captures, plain_pass
from tests.tiny import save_tiny_model


@pytest.fixture(scope="module")
def steering(direction):
    def build(**changes):
        site = {"direction": direction, "layer": (1,), "position": "pre_tool", "device": "cpu"}
        return ReplaySettings(**site | {"alpha": (3,), "controls": 1, "limit": 1} | changes)

    return build


@pytest.fixture(scope="module", params=["hybrid", "dense"])
def sampled(request, tmp_path_factory, settings, model_folder):
    """A constrained trace of several calls, by a hybrid model that reasons or a dense one with long markers."""
    folder = tmp_path_factory.mktemp("sampled")
    model = model_folder if request.param == "hybrid" else save_tiny_model(folder / "model", "llama", None)
    for seed in range(20):
        limits = {"constrain": True, "max_turns": 3, "max_new_tokens": 90, "limit": 1, "seed": seed}
        run_task(Doubling(), folder / str(seed), settings(model=model, agent="model", **limits))
        [stored] = Run(folder / str(seed)).traces()
        if sum(len(turn.actions) for turn in stored.trace.turns) > 1:
            return Run(folder / str(seed))
    pytest.fail("no trace made two calls")


def arms(path):
    return {(stored.replay.arm, stored.replay.alpha): stored for stored in Run(path).traces()}


def plain(run, stored, indices, change=lambda _, rows: rows + 3 * UNIT):
    model = load_model(run.manifest.settings.model, "float32", "cpu")
    return plain_pass(model, stored.trace.token_ids, [(1, indices, change)])


@pytest.mark.parametrize("position", ["last_prompt", "pre_tool", "turn_end"])
def test_the_unsteered_arm_is_the_stored_trace(sampled, steering, tmp_path, position):
    summary = replay_run(sampled.path, tmp_path, steering(position=position, occurrence=1, alpha=(0,)))
    [parent], [arm] = sampled.traces(), Run(tmp_path).traces()
    kept = tuple(mark for mark in parent.trace.marks if mark.token_index >= arm.replay.fork.token_index)
    assert arm.trace == parent.trace.model_copy(update={"marks": kept}) and len(kept) < len(parent.trace.marks)
    assert Run(tmp_path).labels(arm.id).task == sampled.labels(parent.id).task
    assert not summary.departures and not summary.mismatches


@pytest.mark.parametrize("steer", ["once", "continuous", "every_turn"])
def test_steered_captures_equal_a_plain_hook(sampled, steering, tmp_path, steer):
    replay_run(sampled.path, tmp_path, steering(steer=steer, alpha=(-0.5, 0.1, 0.5)))
    # A random model may finish at once.
    steered_arms = [arm for (name, alpha), arm in arms(tmp_path).items() if name == "direction" and alpha]
    run, arm = Run(tmp_path), max(steered_arms, key=lambda arm: len(arm.trace.turns))
    fork = arm.replay.fork.token_index
    calls = [mark.token_index for mark in arm.trace.marks if mark.position is Position.PRE_TOOL]
    steered = {"once": [fork], "continuous": slice(fork, None), "every_turn": calls}[steer]
    assert len(calls) > 1
    residuals, logprobs = plain(run, arm, steered, lambda _, rows: rows + arm.replay.alpha * UNIT)
    assert_captures(run, arm, residuals)
    drawn = [index for turn in arm.trace.turns for index in range(max(turn.start, fork + 1), turn.end)]
    expected = [logprobs[index - 1, arm.trace.token_ids[index]] for index in drawn]
    np.testing.assert_allclose(run.confidence(arm.id).logprobs[drawn], expected, atol=1e-3)


@pytest.mark.parametrize("position", ["last_prompt", "pre_tool"])
def test_a_forced_pass_steers_the_same_positions(finished_run, steering, tmp_path, position):
    summary = replay_run(finished_run, tmp_path, steering(steer="every_turn", position=position))
    assert "steering cannot change them" in str(summary)
    run, arm = Run(tmp_path), arms(tmp_path)["direction", 3]
    parent = Run(finished_run).trace(arm.replay.parent_id).trace
    indices = [mark.token_index for mark in parent.marks if mark.position == position]
    assert arm.trace.token_ids == parent.token_ids and [edit.start for edit in arm.replay.edits] == indices
    assert_captures(run, arm, plain(run, arm, indices)[0])


def test_strings_are_scored_whole_after_the_calls_opening(sampled, steering, tmp_path):
    controls = ("double", "an unlikely name", "b", "c", "d")
    replay_run(sampled.path, tmp_path, steering(depth="logprobs", steer="continuous", control_strings=controls))
    run, arm = Run(tmp_path), arms(tmp_path)["direction", 3]
    reading, tokens = arm.replay.reading, list(arm.trace.token_ids)
    assert reading.target.text == "finish" and reading.prefix in ("<tool_call>\n<function=", '<tool_call>\n{"name": "')
    tokenizer = AutoTokenizer.from_pretrained(run.manifest.settings.model)
    model = load_model(run.manifest.settings.model, "float32", "cpu")
    start = len(tokens) + len(tokenizer.encode(reading.prefix))
    for scored in (reading.target, reading.controls[1]):
        whole = tokens + tokenizer.encode(reading.prefix + scored.text)
        for alpha, found in ((3, scored.logprob), (0, scored.unsteered)):
            edit = (1, slice(len(tokens) - 1, None), lambda _, rows, alpha=alpha: rows + alpha * UNIT)
            logprobs = plain_pass(model, whole, [edit])[1].numpy()
            assert found == pytest.approx(sum(logprobs[i - 1, whole[i]] for i in range(start, len(whole))), abs=1e-3)


def test_units_erasure_and_patching(finished_run, steering, tmp_path):
    source = Run(finished_run)
    site = load_dataset(finished_run)
    vectors = site.vectors(site.rows_at(next(s for s in site.sites if s == (1, "pre_tool"))))
    own, donor = (source.trace(source.ids()[number]) for number in (0, 2))

    def first_call(stored):
        index = next(mark.token_index for mark in stored.trace.marks if mark.position == "pre_tool")
        activations = source.activations(stored.id)
        return activations.layers[1][list(activations.token_indices).index(index)]

    h, unit = first_call(own), UNIT.numpy()
    cases = {
        "sigma": ({"unit": "sigma"}, h + 3 * (vectors @ unit).std() * unit),
        "norm": ({"unit": "norm"}, h + 3 * np.linalg.norm(h) * unit),
        "erase": ({"alpha": (), "erase": True}, h - (h - vectors.mean(0)) @ unit * unit),
        "patch": ({"alpha": (), "patch": donor.id, "direction": None}, first_call(donor)),
    }
    for name, (changes, expected) in cases.items():
        summary = replay_run(finished_run, tmp_path / name, steering(depth="logprobs", layer=(1, 3), **changes))
        assert summary.unit == name
        _, arm, control = Run(tmp_path / name).traces()
        assert np.allclose(Run(tmp_path / name).activations(arm.id).layers[1][0], expected, atol=1e-4)
        assert audit_run(tmp_path / name).sound
        if name != "erase":
            assert control.replay.edits[0].effect.change == pytest.approx(np.linalg.norm(expected - h), rel=1e-3)


def test_the_donor_of_a_patch_is_not_patched(finished_run, steering):
    donor, *others = Run(finished_run).ids()
    replay = Replay(finished_run, steering(alpha=(), patch=donor, direction=None, limit=None))
    assert {planned.parent_id for planned in replay.arms.values()} == set(others)


def test_arms_take_their_guesses_from_the_parent(settings, steering, tmp_path):
    run_task(Doubling(), tmp_path / "run", settings(agent="model", limit=1, max_turns=1, max_new_tokens=60))
    steps, arms = {}, {}
    for drafts in (False, True):
        replay = Replay(
            tmp_path / "run", steering(depth="turn", position="last_prompt", alpha=(0.01, 5), drafts=drafts)
        )
        replay.write(out := tmp_path / str(drafts))
        steps[drafts] = replay.model.engine.stats["sampling_steps"]
        arms[drafts] = [stored.trace.token_ids for stored in Run(out).traces()]
    assert arms[True] == arms[False] and steps[True] < steps[False] / 2


def test_the_prefix_is_computed_once(finished_run, steering, tmp_path):
    replay = Replay(finished_run, steering(depth="turn", max_new_tokens=4, take_over=True, controls=40, limit=2))
    before = replay.model.engine.stats["computed_tokens"]
    replay.write(tmp_path)
    prefixes = sum(planned.fork.token_index for planned in replay.arms.values() if not planned.alpha)
    assert replay.model.engine.stats["computed_tokens"] - before <= prefixes + 4 * len(replay.arms)
    assert not replay.model.engine.stats["evictions"]


def test_a_replay_is_a_run(finished_run, steering, tmp_path):
    out = tmp_path / "replay"
    replay_run(finished_run, out, steering(steer="continuous", alpha=(0, 2), limit=2, turn=1))
    assert audit_run(out, AuditSettings(sample=6)).sound
    export_run(out, "parquet", tmp_path / "export")
    rows = pq.read_table(tmp_path / "export/traces.parquet").to_pylist()
    expected = [("direction", 0, True), ("direction", 2, True), ("random_dense_0", 2, True)]
    assert [(row["arm"], row["alpha"], row["label_correct"]) for row in rows[:3]] == expected
    assert all(Run(finished_run).trace(row["parent_id"]).instance_id == row["instance_id"] for row in rows)
    assert len(set(load_dataset(out).rows["instance_id"].to_pylist())) == 2
    with pytest.raises(UserError, match="one for each arm"):
        export_run(out, "predictions", tmp_path / "predictions.json")
    with pytest.raises(UserError, match="replay the run that it came from"):
        replay_run(out, tmp_path / "again", steering())

    record = Run(out).file("traces", rows[1]["trace_id"])
    record.write_text(record.read_text().replace('"amount": 2.0', '"amount": 2.5'))
    assert not audit_run(out, AuditSettings(sample=6)).sound


def test_outcomes_of_a_cut_replay_stay_missing(finished_run, steering, tmp_path):
    task = Doubling()
    replay_run(finished_run, tmp_path, steering(depth="turn", occurrence=-1), task)
    assert not task.events
    label_run(tmp_path)
    grade_run(tmp_path)
    summary = summarize(tmp_path)
    assert "correct" not in summary.labels and summary.labels["finished"].known == 0 and not summary.ungraded


def test_resuming_redoes_only_what_is_missing_or_damaged(finished_run, steering, tmp_path):
    first = replay_run(finished_run, tmp_path, steering(depth="turn"))
    run = Run(tmp_path)
    kept, lost, damaged = run.ids()
    written = run.file("traces", kept).stat().st_mtime_ns
    run.file("traces", lost).unlink()
    run.file("activations", damaged).write_bytes(b"")
    assert replay_run(finished_run, tmp_path, steering(depth="turn", alpha=(3, 4))).traces == first.traces + 2
    assert run.file("traces", kept).stat().st_mtime_ns == written and run.whole_trace(damaged)
    with pytest.raises(UserError, match=r"replay\.steer was"):
        replay_run(finished_run, tmp_path, steering(depth="turn", alpha=(3, 4), steer="continuous"))


def test_a_changed_tool_result_is_reported_and_not_shown_to_the_model(run_path, steering, tmp_path):
    run = Run(run_path)
    record = run.file("traces", run.ids()[0])
    record.write_text(record.read_text().replace('"output": "-2"', '"output": "-7"'))
    summary = replay_run(run_path, tmp_path / "replay", steering(occurrence=-1))
    [[mismatch]] = summary.mismatches.values()
    assert "-7" in mismatch.recorded and "-2" in mismatch.found and "other results in 1 traces" in str(summary)
    assert not summary.departures


def test_a_failed_tool_is_an_error_that_is_retried(finished_run, steering, tmp_path):
    assert len(replay_run(finished_run, tmp_path, steering(limit=2), Doubling(broken_tools=[1])).errors) == 3
    summary = replay_run(finished_run, tmp_path, steering(limit=2), Doubling())
    assert (summary.traces, summary.errors) == (6, {})


def test_overflow_is_degenerate_output(settings, steering, tmp_path_factory, tmp_path):
    parent = tmp_path_factory.mktemp("half")
    run_task(Doubling(), parent, settings(dtype="float16", limit=1))
    summary = replay_run(parent, tmp_path, steering(alpha=(1e9,), take_over=True, depth="turn", max_new_tokens=3))
    arm = arms(tmp_path)["direction", 1e9]
    assert not summary.errors and arm.replay.degenerate == "non_finite"
    assert summary.doses[0].measures["degenerate"].direction.mean == 1
    assert Run(tmp_path).labels(arm.id).merged["finished"] is None
    assert audit_run(tmp_path, AuditSettings(sample=0)).sound


def test_a_change_lost_to_rounding_is_said_to_show_nothing(finished_run, steering, tmp_path):
    summary = replay_run(finished_run, tmp_path, steering(alpha=(1e-5, 3), dtype="bfloat16", depth="logprobs"))
    lost, kept = summary.doses
    assert not lost.applied and lost.norms.change < lost.norms.intended / 2 and kept.applied
    assert "this dose shows nothing" in str(summary)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"direction": np.ones(63)}, "width 64"),
        ({"direction": np.zeros(64)}, "is zero"),
        ({"direction": np.full(64, np.nan)}, "NaN"),
        ({"early": np.ones(64), "late": np.ones(64)}, "2 tensors (early, late)"),
    ],
)
def test_bad_directions_are_refused_before_the_model_loads(cli, finished_run, tmp_path, no_model, tensors, message):
    save_file(tensors, tmp_path / "bad.safetensors")
    site = ["--direction", tmp_path / "bad.safetensors", "--layer", "1", "--position", "pre_tool", "--alpha", "0,2"]
    assert message in cli("replay", finished_run, *site, "--out", tmp_path / "out", code=2)
    assert not (tmp_path / "out").exists()


def test_another_model_or_tokenizer_is_refused(finished_run, steering, model_folder, tmp_path):
    with pytest.raises(UserError, match="made with other weights"):
        replay_run(finished_run, tmp_path / "out", steering(model=save_tiny_model(tmp_path / "other", seed=1)))
    template = shutil.copytree(model_folder, tmp_path / "edited") / "chat_template.jinja"
    template.write_text(template.read_text() + " ")
    with pytest.raises(UserError, match="made with another tokenizer"):
        replay_run(finished_run, tmp_path / "out", steering(model=str(tmp_path / "edited")))


@needs_docker
def test_a_sandbox_is_restored_from_its_calls(cli, model_folder, direction, tmp_path):
    commands = ["export WORD=kept; echo 1 > new.txt", "date +%N", "echo $WORD; cat new.txt"]
    (tmp_path / "calls.json").write_text(json.dumps([{"name": "bash", "arguments": {"command": c}} for c in commands]))
    with derived_image("true") as image:
        task = ["--task", f"image={image}", "--task", f"cache={tmp_path}", "--limit", "1", "--device", "cpu"]
        script = ["--agent", "scripted", "--script", tmp_path / "calls.json"]
        cli("run", "swebench-pro", "--model", model_folder, *script, *task, "--out", tmp_path / "run")
        site = ["--direction", direction, "--layer", "1", "--position", "pre_tool", "--turn", "2", "--alpha", "0"]
        summary = cli("replay", tmp_path / "run", *site, *task, "--out", tmp_path / "replay", "--json")
        assert containers(image) == []
    [parent], [arm] = Run(tmp_path / "run").traces(), Run(tmp_path / "replay").traces()
    assert arm.trace.token_ids == parent.trace.token_ids and arm.submission == parent.submission
    assert arm.trace.turns[2].actions[0].result.output.split()[:2] == ["kept", "1"]
    assert [mismatch["turn"] for mismatch in summary["mismatches"][parent.id]] == [1]
    assert Run(tmp_path / "replay").labels(arm.id).task == Run(tmp_path / "run").labels(parent.id).task


def test_thinking_is_measured_only_where_the_template_knows_it(sampled, steering, tmp_path):
    first_reply = steering(position="last_prompt", depth="turn", max_new_tokens=4)
    [dose] = replay_run(sampled.path, tmp_path, first_reply).doses
    assert any("has_think_v1" in name for name in dose.measures) == sampled.manifest.can_think
    assert summarize(tmp_path).stop_reasons == {"replay_cut": 3}
