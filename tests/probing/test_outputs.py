import os
from itertools import count
from pathlib import Path

import pytest

from probing.errors import Refusal
from probing.outputs import Destination


def pair(folder):
    return Destination(folder, "a pair", dict.fromkeys(("a", "b*"), lambda file: file.read_text().startswith("ours")))


def write(folder, text, names="ab"):
    with pair(folder).replacing() as stage:
        for name in names:
            (stage / name).write_text(text)


def held(folder):
    return {file.name: file.read_text() for file in folder.iterdir() if file.is_file() and file.suffix != ".lock"}


def test_an_earlier_result_goes_whole_and_other_files_stay(tmp_path):
    (tmp_path / "notes").write_text("mine")
    write(tmp_path, "ours 1", ["a", "b", "b2"])
    write(tmp_path, "ours 2")
    assert held(tmp_path) == {"a": "ours 2", "b": "ours 2", "notes": "mine"} and len(os.listdir(tmp_path)) == 3  # noqa: PTH208


def test_a_strangers_file_is_kept_even_if_it_comes_meanwhile(tmp_path):
    with pytest.raises(Refusal, match="did not write it as a pair"), pair(tmp_path).replacing() as stage:
        (stage / "b").write_text("ours")
        (tmp_path / "b").write_bytes(b"\xff")
    assert (tmp_path / "b").read_bytes() == b"\xff"


def test_a_second_writer_is_refused(tmp_path):
    with pair(tmp_path).replacing() as stage:
        (stage / "a").write_text("ours 1")
        with pytest.raises(Refusal, match="another command"):
            write(tmp_path, "ours 2")
    assert held(tmp_path) == {"a": "ours 1"}


@pytest.mark.parametrize("failing", range(4))
def test_a_failure_restores_the_earlier_result_and_no_moment_mixes_two(tmp_path, monkeypatch, failing):
    write(tmp_path, "ours 1")
    replace, moves, seen = Path.replace, count(), []

    def watched(source, target):
        seen.append(held(tmp_path))
        if next(moves) == failing:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", watched)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, "ours 2")
    assert held(tmp_path) == {"a": "ours 1", "b": "ours 1"}
    assert all(len(set(files.values())) <= 1 and ("a" not in files or "b" in files) for files in seen)
