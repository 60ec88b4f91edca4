import errno
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import ReplaySettings, Run, replay_run, run_task
from harness.engine.loaded_model import LoadedModel
from harness.runs.shards import merge_runs
from probing.files import exclusive
from tests.harness.doubling import Doubling
from tests.harness.faults import assert_same


@pytest.fixture(scope="module")
def made(tmp_path_factory, settings):
    folder, model = tmp_path_factory.mktemp("shards"), LoadedModel.load(settings())
    wanted = {"0": {}, "1": {}, "2": {}, "2-seed": {"seed": 1}, "2-once": {"attempts": 1}}
    for name, changes in wanted.items():
        shard = settings(**{"attempts": 2, "shard": f"{name[0]}/3"} | changes)
        run_task(Doubling(), folder / name, shard, load=lambda: model)
    return folder


@pytest.fixture
def shards(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "shards"))


def test_merged_shards_are_the_whole_run(shards, cli, finished_run, settings):
    assert [len(Run(name).ids()) for name in "012"] == [4, 2, 2]
    Run("1").file("traces", Run("1").ids()[0]).unlink()
    assert cli("merge", 2, 0, 1, "--out", "all", "--json")["traces"] == 7
    run_task(Doubling(), "all", settings(attempts=2))
    assert_same("all", finished_run)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("0 1", "missing, such as 2/3"),
        ("0 1 2 2", "each shard once"),
        ("0 1 2 2-seed", "both the shard 2/3"),
        ("0 1 2-seed", "seed was 0, now 1"),
        ("0 1 2-once", "attempts was 2, now 1"),
    ],
)
def test_shards_that_do_not_make_one_run_are_refused(shards, cli, names, message):
    assert message in cli("merge", *names.split(), "--out", "all", code=2)
    assert not Run("all").exists


def test_a_damaged_trace_is_named(shards, cli):
    id = Run("2").ids()[0]
    Run("2").file("activations", id).write_bytes(b"")
    assert id in cli("merge", 0, 1, 2, "--out", "all", code=2)


@pytest.mark.parametrize("flags", ["--shard 3/3", "--shard 1", "--workers 2 --device cuda:1", "--gpus-per-worker 2"])
def test_impossible_flags_are_refused(cli, tmp_path, flags):
    assert "settings: " in cli("run", "hotpotqa", "--model", "m", "--out", tmp_path, *flags.split(), code=2)


def test_shards_of_a_replay(finished_run, tmp_path):
    save_file({"direction": np.ones(64, np.float32)}, tmp_path / "direction")
    steering = {"direction": tmp_path / "direction", "layer": 1, "position": "pre_tool", "alpha": 3, "depth": "turn"}
    for name, shard in {"0": "0/2", "1": "1/2", "whole": None}.items():
        replay_run(finished_run, tmp_path / name, ReplaySettings(**steering, controls=1, limit=3, shard=shard))
    assert merge_runs([tmp_path / "0", tmp_path / "1"], tmp_path / "merged").stop_reasons == {"replay_cut": 9}
    assert_same(tmp_path / "merged", tmp_path / "whole")


def test_read_only_shards_merge(shards, cli, monkeypatch):
    def read_only(path, busy):
        if path.parent.name != "whole":
            raise OSError(errno.EROFS, "Read-only file system")
        return exclusive(path, busy)

    monkeypatch.setattr("harness.runs.store.exclusive", read_only)
    assert cli("merge", "0", "1", "2", "--out", "whole", "--json")["traces"] == 8
