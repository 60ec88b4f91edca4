"""Every command that makes a run gets all of the pipeline."""

import shutil

import pytest

from agents.errors import UserError
from harness import Run, label_run, merge_runs
from tests.harness.faults import assert_same
from tests.harness.pipeline.producers import NAMES, producers


@pytest.fixture(scope="module")
def commands(tmp_path_factory, settings, finished_run):
    return producers(tmp_path_factory.mktemp("inputs"), settings, finished_run)


@pytest.fixture(scope="module", params=NAMES)
def made(request, tmp_path_factory, commands):
    path = tmp_path_factory.mktemp(request.param) / "run"
    commands[request.param](path)
    return commands[request.param], path


@pytest.fixture
def run(made, tmp_path):
    return Run(shutil.copytree(made[1], tmp_path / "run"))


def test_damaged_traces_are_made_again_and_nothing_is_destroyed(made, run, caplog):
    command, reference = made
    label_run(run.path, lambda stored: {"mine": True})
    kept, flipped, cut, *_ = run.ids()
    written, vectors = run.file("traces", kept).stat().st_mtime_ns, run.file("activations", flipped)
    vectors.write_bytes(damaged := vectors.read_bytes()[:-4] + b"flip")
    run.file("traces", cut).write_text("{")
    command(run.path)
    assert "2 traces" in caplog.text and run.file("traces", kept).stat().st_mtime_ns == written
    assert (run.path / "damaged/activations" / vectors.name).read_bytes() == damaged
    assert "mine" in (run.path / "damaged/labels" / f"{cut}.json").read_text()
    for id in run.ids():
        run.write_labels(id, run.labels(id).model_copy(update={"user": {}}))
    assert_same(run.path, reference)


def test_lost_labels_come_back_without_the_model(made, run, no_model):
    command, reference = made
    missing, broken, *_ = run.ids()
    run.file("labels", missing).unlink()
    run.file("labels", broken).write_text("{,")
    command(run.path)
    assert [run.labels(id) for id in run.ids()] == [Run(reference).labels(id) for id in run.ids()]
    assert (run.path / "damaged/labels" / f"{broken}.json").read_text() == "{,"


def test_merged_shards_are_the_whole_run(made, tmp_path):
    command, reference = made
    for index in range(2):
        command(tmp_path / str(index), shard=f"{index}/2")
    first, second = ({stored.instance_id for stored in Run(tmp_path / name).traces()} for name in "01")
    assert first and second and not first & second
    merge_runs([tmp_path / "1", tmp_path / "0"], tmp_path / "merged")
    command(tmp_path / "merged")
    assert_same(tmp_path / "merged", reference)


def test_no_other_command_adds_to_it(made, run, commands, no_model):
    for other in commands.values():
        if other is not made[0]:
            with pytest.raises(UserError, match=r"it holds .*, not "):
                other(run.path)
    assert run.manifest == Run(made[1]).manifest
