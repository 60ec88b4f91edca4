import asyncio
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from agents.codec import call_message
from agents.errors import UserError
from harness import CaptureSettings, Run, capture_prompts, export_run, load_dataset, run_task
from harness.engine import load_model
from harness.studies.guard.canaries import anchored
from harness.studies.guard.environment import Drifted
from harness.studies.guard.guard import AgentProbeGuard
from harness.studies.guard.sources import open_gate
from harness.studies.settings import AssessSettings
from probing import Probe
from probing.guard.gate import Gate
from tests.plain import plain_pass

SITE = ("--label", "size", "--threshold", 10, "--layers", 1, "--positions", "pre_tool", "--k", 20, "--permutations", 19)


def chat(stored):
    messages = list(stored.trace.messages)
    for turn in stored.trace.turns:
        [action] = turn.actions
        messages += [call_message(action.call), {"role": "tool", "content": action.result.output}]
    return messages


def offline(probe, run, stored):
    return probe.score(*run.activations(stored.id).history(stored.trace.marks, probe.site))


def test_a_growing_conversation_equals_a_plain_pass_and_no_token_is_computed_twice(guard, trained):
    stored, probe, engine = list(Run(trained / "run").traces())[20], guard.gate.deciding, guard.model.engine
    marks = [mark.token_index for mark in stored.trace.marks if mark.position == "pre_tool"]
    plain = plain_pass(engine.stock_model, stored.trace.token_ids)[0][marks, 1]
    guard.forget()
    before = engine.stats["computed_tokens"]
    assert guard.assess(chat(stored)[:1], stored.tools).score is None
    for turn in (0, 1, 2, 1):
        expected = probe.probabilities(plain[: turn + 1].mean(0).numpy())
        assert guard.assess(chat(stored)[: 3 + 2 * turn], stored.tools).score == pytest.approx(expected, abs=1e-3)
    assert engine.stats["computed_tokens"] - before <= marks[-1] + 1


def test_assess_works_in_a_running_loop_and_refuses_what_does_not_fit(guard, trained):
    run = Run(trained / "run")
    stored = next(run.traces())

    async def notebook():
        return guard.assess(chat(stored), stored.tools).score

    assert asyncio.run(notebook()) == pytest.approx(offline(guard.gate.deciding, run, stored), abs=1e-3)
    with pytest.raises(UserError, match="takes at most 32768"):
        guard.assess("a " * 40_000)


@pytest.mark.parametrize("batch", [1, 8])
def test_the_command_gives_the_runs_scores_at_any_batch_size(trained, model_folder, tmp_path, cli, batch):
    run, probe = Run(trained / "run"), Probe.load(trained / "probe")
    traces = list(run.traces())[::4]
    (tmp_path / "p.json").write_text(json.dumps([{"messages": chat(s), "tools": s.tools} for s in traces]))
    flags = ("--model", model_folder, "--prompts", tmp_path / "p.json", "--max-sequences", batch, "--json")
    found = cli("assess", trained / "probe", *flags)
    assert {row["action"] for row in found} >= {"skip", "proceed"}
    assert [row["score"] for row in found] == pytest.approx([offline(probe, run, s) for s in traces], abs=1e-3)


@pytest.mark.parametrize("noise", [0.01, 1])
def test_other_weights_are_refused_and_the_command_in_the_refusal_mends_that(
    trained, model_folder, tmp_path, cli, noise
):
    other, probe = shutil.copytree(model_folder, tmp_path / "other model"), tmp_path / "probe"
    shutil.copytree(trained / "probe", probe)
    model = load_model(model_folder, device="cpu")
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.mul_(1 + noise * torch.randn_like(weight))
    model.save_pretrained(other)
    settings = AssessSettings(model=str(other), device="cpu")
    with pytest.raises(Drifted, match=r"other weights; its canaries have cosine -?\d") as refusal:
        AgentProbeGuard.load(probe, settings)
    cli(*shlex.split(str(refusal.value).splitlines()[-1])[1:])
    mended = AgentProbeGuard.load(tmp_path / "probe-refit", settings)
    assert mended.check()["size"].score_shift < 1e-3
    assert mended.gate.deciding.card.instances == Probe.load(probe).card.instances


def test_the_same_weights_computed_differently_are_refused(trained, model_folder, tmp_path):
    config = shutil.copytree(model_folder, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.01}))
    with pytest.raises(Drifted, match="here: its canaries have cosine"):
        AgentProbeGuard.load(trained / "probe", AssessSettings(model=str(config.parent), device="cpu"))


def test_canaries_come_from_exports_and_merged_runs_and_are_never_skipped(guard, trained, tmp_path, cli):
    export_run(trained / "run", "parquet", tmp_path / "export")
    parquet = tmp_path / "export" / "activations.parquet"
    for name, sources in {"exported": [parquet], "merged": [trained / "run", tmp_path / "export"]}.items():
        cli("probe", *sources, *SITE, "--out", tmp_path / name)
        assert Probe.load(tmp_path / name).card.canaries == guard.gate.deciding.card.canaries
    settings = AssessSettings(model="m")
    with pytest.raises(UserError, match="say which"):
        AgentProbeGuard(open_gate(tmp_path / "exported"), guard.model, settings).assess("Hello")
    (tmp_path / "export" / "traces.parquet").unlink()
    cli("probe", parquet, *SITE, "--out", tmp_path / "bare")
    with pytest.raises(Drifted, match=r"(?s)no canaries.*--run size=RUN"):
        AgentProbeGuard(open_gate(tmp_path / "bare"), guard.model, settings).assess("Hello")


def test_two_probes_keep_their_own_layouts_and_labels(trained, model_folder, tmp_path, cli):
    traces = list(Run(trained / "run").traces())
    rows = [{"prompt": f"{n} is {'big!' if n % 2 else 'small?'}", "label": n % 2} for n in range(24)]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    capture_prompts(
        tmp_path / "p.json", tmp_path / "run", CaptureSettings(model=model_folder, layers=(2,), device="cpu")
    )
    cli("probe", tmp_path / "run", "--k", 5, "--permutations", 19, "--out", tmp_path / "plain")
    guard = AgentProbeGuard.load(
        [tmp_path / "plain", trained / "probe"], AssessSettings(model=model_folder, device="cpu")
    )
    stored, plain, engine = traces[0], guard.gate.deciding, guard.model.engine
    for count in (1, 3, 5):
        messages = [*chat(stored)[:count], {"role": "user", "content": "And?"}][: count + (count == 5)]
        tokens = guard.model.codec.opening(messages, stored.tools)
        expected = plain.probabilities(plain_pass(engine.stock_model, tokens)[0][-1, 2].numpy())
        assert guard.assess(messages, stored.tools).score == pytest.approx(expected, abs=1e-3)

    size = guard.gate.probes["size"]
    guard.refit([row["prompt"] for row in rows], {"label": [1 - row["label"] for row in rows]})
    assert guard.assess("101 is big!").score < 0.5 < guard.assess("100 is small?").score
    assert guard.gate.probes["size"] is size
    with pytest.raises(UserError, match="its own labels"):
        guard.refit(["a"], [True])
    guard.save(tmp_path / "guard")
    assert open_gate(tmp_path / "guard").fingerprint() == guard.gate.fingerprint()


def test_a_runs_worked_examples_are_not_taken_for_turns(guard, settings, tmp_path):
    run_task("hotpotqa", tmp_path, settings(data="synthetic", limit=1))
    run = Run(tmp_path)
    probe, [stored] = anchored(guard.gate.deciding, load_dataset(tmp_path), tmp_path), run.traces()
    assert probe.card.origin.examples
    found = AgentProbeGuard(Gate.of([probe]), guard.model, AssessSettings(model="m")).assess(chat(stored), stored.tools)
    assert found.score == pytest.approx(offline(probe, run, stored), rel=1e-3)


def test_a_hub_repository_is_read_like_a_folder(trained, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, revision, **_: asked.append((name, revision)) or trained / "probe",
    )
    assert list(open_gate("hf://owner/name@v1").probes) == ["size"] and asked == [("owner/name", "v1")]


def test_a_replay_gives_neither_a_curve_nor_a_refit(tmp_path, cli):
    stored = Path(__file__).parents[3] / "fixtures" / "v1"
    assert "is a replay" in cli("guard", stored / "probe", "--run", stored / "replay", code=2)
    flags = ("--model", "unused", "--run", f"correct={stored / 'replay'}", "--out", tmp_path)
    assert "is a replay" in cli("refit", stored / "probe", *flags, code=2)
