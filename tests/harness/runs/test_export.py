import json

import datasets
import numpy as np
import pytest

from agents.errors import UserError
from harness import Run, export_run, load_dataset
from harness.runs.stored import StoredLabels


def test_parquet_loads_in_datasets_and_equals_the_store(run_path, tmp_path):
    export_run(run_path, "parquet", tmp_path / "out")
    traces, rows = (
        datasets.Dataset.from_parquet(str(tmp_path / "out" / f"{name}.parquet"), cache_dir=tmp_path / "cache")
        for name in ("traces", "activations")
    )
    run = Run(run_path)
    assert list(traces["label_correct"]) == [True, True, False, False] * 2
    assert traces[0]["label_tool_ok"] == [False, True, True]
    assert [tuple(ids) for ids in traces["token_ids"]] == [stored.trace.token_ids for stored in run.traces()]
    assert len(rows) == 2 * sum(len(stored.trace.marks) for stored in run.traces())
    for row in rows:
        stored = run.activations(row["trace_id"])
        expected = stored.layers[row["layer"]][stored.token_indices.tolist().index(row["token_index"])]
        assert row["activation"] == expected.tolist() and row["retokenised"] is False
        assert row["label_tool_ok"] == (row["turn"] > 0 if row["position"] == "pre_tool" else None)
        assert row["label_correct"] == (row["label_size"] % 2 == 0)


def test_a_run_and_its_export_are_the_same_dataset(run_path, tmp_path):
    export_run(run_path, "parquet", tmp_path / "out")
    ours, theirs = load_dataset(run_path), load_dataset(tmp_path / "out")
    assert (ours.sites, ours.environment) == (theirs.sites, theirs.environment)
    for site in ours.sites:
        chosen = np.random.default_rng(0).integers(len(ours.rows_at(site)), size=9)
        assert np.array_equal(ours.vectors(ours.rows_at(site)[chosen]), theirs.vectors(theirs.rows_at(site)[chosen]))
    with pytest.raises(UserError, match="only once"):
        load_dataset([run_path, run_path / "."])


def test_predictions_need_one_attempt(run_path, tmp_path, cli):
    command = ("export", run_path, "--format", "predictions", "--out", tmp_path / "p.json")
    assert "--attempt 0 to 1" in cli(*command, code=2)
    cli(*command, "--attempt", 1)
    assert json.loads((tmp_path / "p.json").read_text())["a/b"] == {"n": 3}


def test_an_export_never_overwrites_the_run(run_path):
    for format, out in [("predictions", "manifest.json"), ("atif", "traces")]:
        with pytest.raises(UserError, match="part of the run"):
            export_run(run_path, format, run_path / out)


def test_atif_has_a_step_a_turn_and_results_that_name_their_calls(run_path, tmp_path):
    assert export_run(run_path, "atif", tmp_path / "atif").traces == 8
    steps = json.loads((tmp_path / "atif" / f"{Run(run_path).ids()[2]}.json").read_text())["steps"]
    assert [(step["step_id"], step["source"]) for step in steps] == list(enumerate(["user"] + ["agent"] * 3, 1))
    [call], [result] = steps[2]["tool_calls"], steps[2]["observation"]["results"]
    assert (call["function_name"], call["arguments"]) == ("double", {"n": 1})
    assert result == {"source_call_id": call["tool_call_id"], "content": "2"}


def test_a_file_is_not_taken_for_a_folder_nor_the_reverse(run_path, tmp_path):
    (tmp_path / "file").touch()
    for format, out in [("predictions", tmp_path), ("parquet", tmp_path / "file"), ("atif", tmp_path / "file")]:
        with pytest.raises(UserError, match=r"a folder is needed|did not write it"):
            export_run(run_path, format, out, 0 if format == "predictions" else None)


def test_predictions_count_what_a_guard_stopped_as_unfinished(run_path, tmp_path):
    run = Run(run_path)
    run.write_labels(run.ids()[0], StoredLabels(ended=False))
    export = export_run(run_path, "predictions", tmp_path / "p.json", attempt=0)
    assert (export.traces, export.absent) == (3, 1)
