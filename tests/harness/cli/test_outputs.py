"""Every `--out` replaces only what that command wrote."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released import relocate, unpack

COMMANDS = {
    "export hotpot --format predictions --out out/thesis.tex": ["thesis.tex"],
    "export run --format parquet --out out": ["traces.parquet", "activations.parquet"],
    "export run --format atif --out out": ["notes.json"],
    "PROBE --out out": ["analysis.json", "probe.json", "probe.safetensors"],
    "guard probe --out out": ["guard.json", "savings.json"],
    "report run --out out/page.html": ["page.html"],
    "causal run --probe probe --out out": ["causal.json"],
    "memory-study --model model --data synthetic --out out": ["study.json", "prompts/notes.txt"],
}


@pytest.fixture
def commands(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(unpack(tmp_path))
    relocate(tmp_path, model_folder)
    probe = json.loads(Path("commands.json").read_text())["probe"]["command"]
    return lambda command: shlex.split(command.replace("PROBE", probe))


def files():
    return {str(file): file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}


@pytest.mark.parametrize(("command", "name"), [(command, name) for command in COMMANDS for name in COMMANDS[command]])
def test_a_strangers_file_is_left_as_it_is(commands, cli, no_model, command, name):
    (file := Path("out", name)).parent.mkdir(parents=True)
    file.write_text('{"answer": {}, "sp": {}}')
    assert "out" in cli(*commands(command), code=2)
    assert files() == {str(file): b'{"answer": {}, "sp": {}}'}


@pytest.mark.parametrize("command", list(COMMANDS)[:6])
def test_a_command_replaces_its_own_result(commands, cli, command):
    cli(*commands(command))
    first = files()
    cli(*commands(command))
    assert files().keys() == first.keys() and not [name for name in first if name.endswith((".lock", ".partial"))]


def test_predictions_that_were_edited_are_the_users(commands, cli):
    cli(*commands(command := next(iter(COMMANDS))))
    Path("out/thesis.tex").write_text("{}")
    assert "did not write it" in cli(*commands(command), code=2)


def test_a_guard_replaces_its_probes_and_no_other(commands, cli):
    cli("guard", "probe", "probe", "--out", "out")
    [second] = Path("out").glob("*-2")
    cli("guard", "probe", "--out", "out")
    assert not any(second.iterdir())
    cli(*commands(f"PROBE --out {second}"))
    assert "did not write it" in cli("guard", "probe", "probe", "--out", "out", code=2)


def test_a_reader_that_has_left_is_no_error(run_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [Path(sys.executable).with_name("rollprobe"), "show", run_path]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")
