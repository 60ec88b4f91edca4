import json

import numpy as np
import pytest

from agents.errors import UserError
from harness import AuditSettings, Run, audit_run, run_task
from harness.engine import load_model, plain_residuals
from harness.runs.activations import Activations
from tests.harness.doubling import Doubling
from tests.tiny import tiny_model, tiny_tokenizer

EVERY_TRACE, NO_WEIGHTS = AuditSettings(sample=100), AuditSettings(sample=0)


def rewrite(path, change):
    """Store the first trace again with changed vectors, as a faulty engine would have."""
    run = Run(path)
    stored = next(run.traces())
    old = run.activations(stored.id)
    indices, layers = change(old.token_indices, {layer: vectors.copy() for layer, vectors in old.layers.items()})
    run.add(stored, Activations(indices, layers), run.labels(stored.id))


def scaled(factor):
    def change(indices, layers):
        layers[3][2] *= factor
        return indices, layers

    return change


def test_a_good_run_is_sound(run_path, cli):
    audit = cli("audit", run_path, "--json")
    marks = sum(len(stored.trace.marks) for stored in Run(run_path).traces())
    assert (audit["sound"], audit["traces"], audit["captures"], audit["recomputed_traces"]) == (True, 8, 2 * marks, 4)
    assert audit["max_error"] < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (scaled(np.nan), "not finite"),
        (scaled(0), "all zero"),
        (lambda indices, layers: (indices, {n: v[:, :-1] for n, v in layers.items()}), "shape"),
        (lambda indices, layers: (indices[1:], {n: v[1:] for n, v in layers.items()}), "no vector"),
        (lambda indices, layers: (indices, {1: layers[1]}), "layer_3"),
    ],
)
def test_bad_vectors_fail_without_the_weights(run_path, no_model, change, message):
    rewrite(run_path, change)
    audit = audit_run(run_path, NO_WEIGHTS)
    assert not audit.sound and message in audit.problems[0]


def test_a_small_error_fails_in_float32(run_path):
    rewrite(run_path, scaled(1.001))
    [problem] = audit_run(run_path, EVERY_TRACE).problems
    assert "plain forward pass" in problem


def test_a_capture_dropped_from_the_record_too_is_noticed(run_path):
    run = Run(run_path)
    stored = next(run.traces())
    kept = tuple(mark for mark in stored.trace.marks if (mark.position, mark.turn) != ("pre_tool", 1))
    shorter = stored.model_copy(update={"trace": stored.trace.model_copy(update={"marks": kept})})
    run.add(shorter, run.activations(stored.id), run.labels(stored.id))
    assert "pre_tool" in audit_run(run_path, NO_WEIGHTS).problems[0]


def test_damaged_missing_and_swapped_files_are_named(run_path, cli):
    run = Run(run_path)
    ids = run.ids()
    run.file("traces", ids[0]).write_text("{")
    run.file("activations", ids[1]).unlink()
    run.file("activations", ids[2]).write_bytes(run.file("activations", ids[4]).read_bytes())
    run.file("traces", ids[3]).unlink()
    problems = " ".join(cli("audit", run_path, "--sample", 0, "--json", code=1)["problems"])
    assert [id for id in ids if id in problems] == ids[:4]


def test_an_empty_run_is_not_sound_and_a_newer_one_is_refused(run_path, no_model):
    for file in (run_path / "traces").iterdir():
        file.unlink()
    assert not audit_run(run_path).sound
    (run_path / "manifest.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match=r"manifest\.json has format 2"):
        audit_run(run_path)


@pytest.mark.parametrize(("token_shift", "layer"), [(0, 1), (-1, 1), (1, 1), (0, 2)])
def test_bfloat16_allows_rounding_but_no_neighbour(tmp_path, settings, model_folder, token_shift, layer):
    run_task(Doubling(), tmp_path, settings(limit=1, dtype="bfloat16"))
    tokens, model = next(Run(tmp_path).traces()).trace.token_ids, load_model(model_folder, "float32", "cpu")

    def change(indices, layers):
        assert layers[1].dtype.name == "bfloat16"
        layers[1][1] = plain_residuals(model, tokens, [layer], [indices[1] + token_shift])[0, 0].numpy()
        return indices, layers

    rewrite(tmp_path, change)
    assert audit_run(tmp_path).sound == ((token_shift, layer) == (0, 1))


def test_a_model_that_amplifies_rounding_is_judged_by_its_own_rounding(tmp_path, settings):
    tokenizer, folder = tiny_tokenizer("qwen3_6"), tmp_path / "deep"
    tokenizer.save_pretrained(folder)
    kinds = ["linear_attention", "full_attention"] * 12
    tiny_model("qwen3_5_text", len(tokenizer), num_hidden_layers=24, layer_types=kinds).save_pretrained(folder)
    run_task(Doubling(), tmp_path / "run", settings(model=str(folder), limit=2, dtype="bfloat16", layers=(20, 23)))
    audit = audit_run(tmp_path / "run")
    assert audit.median_error > 0.05
    assert audit.sound, audit.problems


def test_bfloat16_vectors_that_are_all_a_little_off_fail(tmp_path, settings):
    run_task(Doubling(), tmp_path, settings(limit=1, dtype="bfloat16"))
    rewrite(tmp_path, lambda indices, layers: (indices, {n: (v * 1.15).astype(v.dtype) for n, v in layers.items()}))
    assert "the median vector" in audit_run(tmp_path).problems[0]
