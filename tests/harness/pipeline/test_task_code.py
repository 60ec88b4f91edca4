"""However a user's tool or grader ends, it costs its own trace."""

import asyncio
import inspect
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from agents.errors import UserError
from agents.trace import ToolResult
from harness import Run, export_run, grade_run, label_run, run_task
from harness.engine.loaded_model import LoadedModel
from harness.runs.stored import StoredLabels
from tests.harness.doubling import Doubling


@pytest.fixture(scope="module")
def model(settings):
    return LoadedModel.load(settings())


@pytest.fixture
def run(tmp_path, settings, model):
    return lambda task: run_task(task, tmp_path, settings(), load=lambda: model)


class Faulty(Doubling):
    """For its second instance, `function` takes the place of `part`."""

    def __init__(self, part, function, blocking=True):
        super().__init__()
        self.part, self.function, self.blocking = part, function, blocking

    def open(self, instance):
        environment = super().open(instance)
        changes = {
            "tool": {"tools": [replace(tool, run=lambda n: self.function()) for tool in environment.tools]},
            "submit": {"submit": lambda trace: self.function()},
        }
        if instance.n != 1:
            return environment
        return self.function() if self.part == "open" else replace(environment, **changes.get(self.part, {}))

    def grade(self, instance, submission):
        return self.function() if (self.part, instance.n) == ("grade", 1) else super().grade(instance, submission)


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("part", ["open", "tool", "submit", "grade"])
@pytest.mark.parametrize("error", [SystemExit(0), StopIteration(), asyncio.CancelledError()], ids=repr)
def test_an_exit_or_a_stop_is_one_traces_error(run, blocking, part, error):
    def raises():
        raise error

    summary = run(Faulty(part, raises, blocking))
    [message] = summary.errors.values()
    assert repr(error) in message and summary.labels["correct"].known == 3


@pytest.mark.parametrize(
    ("part", "function", "wanted"),
    [
        ("tool", lambda: "4", "ToolResult(output=TEXT)"),
        ("tool", lambda: ToolResult(output=4), "ToolResult(output=TEXT)"),
        ("open", list, "Environment(tools)"),
        ("submit", lambda: "4", "a dict of JSON values"),
        ("grade", lambda: None, "a dict of labels"),
        ("grade", lambda: True, "a dict of labels"),
    ],
)
def test_a_wrong_return_is_told_what_to_be_and_not_retried(run, monkeypatch, caplog, part, function, wanted):
    monkeypatch.setattr("harness.pipeline.retries.RETRY_PAUSES", (0,))
    [message] = run(Faulty(part, function)).errors.values()
    assert f"must return {wanted}" in message and wanted in caplog.text and "retrying" not in caplog.text


def test_a_grader_cannot_mix_lists_and_single_values(run, tmp_path):
    summary = run(Faulty("grade", lambda: {"correct": [True] * 3}))
    assert summary.errors and all("a list for some traces" in message for message in summary.errors.values())
    assert export_run(tmp_path, "parquet", tmp_path / "out").traces == 4


def test_labels_that_an_older_run_mixed_are_named(run_path, tmp_path):
    Run(run_path).write_labels(Run(run_path).ids()[0], StoredLabels(task={"correct": (True,) * 3}))
    with pytest.raises(UserError, match="correct is a list for some"):
        export_run(run_path, "parquet", tmp_path / "out")


def test_a_users_label_gives_way_to_a_deferred_grader(run, tmp_path):
    run(Doubling(Doubling.Settings(defer=True)))
    label_run(tmp_path, lambda stored: {"correct": False})
    labels = grade_run(tmp_path, task=Doubling(broken_grades={3})).labels
    assert (labels["correct"].true, labels["correct"].known, labels["correct_user"].false) == (2, 3, 4)
    assert StoredLabels(task={"a": True}, user={"a": False}).merged == {"a": True, "a_user": False}


HUNG = """
import os
from concurrent.futures import ThreadPoolExecutor

import harness.cli
from harness.common import concurrency

concurrency.GRACE_SECONDS = harness.cli.EXIT_SECONDS = 0.2
WHERE = os.environ["HANGS_IN"].split(",")


class Hung(Doubling):
    blocking = "inline" not in WHERE

    def note(self, event):
        if event in WHERE:
            Path("hung").touch()
            ThreadPoolExecutor().submit(time.sleep, 3600).result()

    def grade(self, instance, submission):
        self.note("grade")
"""


@pytest.mark.parametrize(
    ("where", "number"),
    [("tool,close,task closed", signal.SIGTERM), ("tool,inline", signal.SIGINT), ("grade", signal.SIGTERM)],
)
def test_one_signal_ends_a_run_that_hangs(tmp_path, model_folder, monkeypatch, where, number):
    monkeypatch.setenv("HANGS_IN", where)
    (tmp_path / "mine.py").write_text(Path(inspect.getfile(Doubling)).read_text() + HUNG)
    flags = f"run mine:Hung --model {model_folder} --out run --agent oracle --device cpu"
    command = [Path(sys.executable).with_name("rollprobe"), *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (tmp_path / "hung").exists() and process.poll() is None:
                time.sleep(0.05)
            process.send_signal(number)
            errors = process.communicate(timeout=300)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in errors, errors
    assert not Run(tmp_path / "run").failures()
