import json
import shutil

import pytest
from typer.testing import CliRunner

from harness import RunSettings, run_task
from harness.cli import app
from tests.harness.doubling import Doubling


@pytest.fixture(scope="session")
def settings(model_folder):
    def build(**changes):
        return RunSettings(**{"model": model_folder, "agent": "oracle", "layers": (1, 3), "device": "cpu"} | changes)

    return build


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, settings):
    path = tmp_path_factory.mktemp("finished") / "run"
    run_task(Doubling(), path, settings(attempts=2))
    return path


@pytest.fixture
def run_path(finished_run, tmp_path):
    """Two oracle attempts at each of four instances, in a copy that a test may change."""
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def no_model(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("the model was loaded")

    monkeypatch.setattr("harness.engine.loaded_model.load_model", refuse)


@pytest.fixture
def cli():
    def invoke(*arguments, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        if code == 2:
            return result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return invoke
