"""A run resumes by what it holds and what it recorded, not by names."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agents.errors import InfrastructureError
from harness import Run, run_task
from harness.runs.checkpoints import Checkpoint
from tasks.hotpotqa.synthetic import synthetic_questions
from tests.harness.doubling import Doubling
from tests.hub import commit_of, serving
from tests.released import save_released_model, unpack
from tests.tiny import save_tiny_model

RUN = "run hotpotqa --model model --data questions.jsonl --agent oracle --device cpu --out run"
CARD = "---\nconfigs:\n- config_name: distractor\n  data_files:\n  - {split: validation, path: '*.jsonl'}\n---\n"


def write_questions(file, seed=0):
    file.parent.mkdir(exist_ok=True)
    file.write_text("\n".join(question.model_dump_json() for question in synthetic_questions(4, seed)))


@pytest.fixture
def moved(tmp_path, model_folder, cli, monkeypatch):
    shutil.copytree(model_folder, tmp_path / "project" / "model")
    write_questions(tmp_path / "project" / "questions.jsonl")
    monkeypatch.chdir(tmp_path / "project")
    cli(*RUN.split(), "--limit", 2, "--seed", 7, "--task", "examples=false")
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "elsewhere"))


@pytest.mark.parametrize("limit", [2, 3])
def test_a_moved_project_resumes_and_later_commands_find_its_files(moved, cli, limit):
    assert cli(*RUN.split(), "--limit", limit, "--json")["traces"] == limit
    assert cli("audit", "run", "--json")["sound"] and cli("grade", "run", "--json")["traces"] == limit


def test_other_contents_under_a_new_name_are_refused(moved, cli):
    save_tiny_model("other", seed=1)
    assert "weights" in cli(*RUN.split(), "--model", "other", code=2)
    with Path("questions.jsonl").open("a") as file:
        file.write('\n{"id": "new", "question": "Why?"}')
    assert "task.data was" in cli(*RUN.split(), code=2)


def test_settings_that_are_not_given_are_the_recorded_ones(moved, cli, caplog):
    assert cli(*RUN.split(), "--json")["traces"] == 2 and "keeps --limit 2" in caplog.text
    assert cli("run", "hotpotqa", "--out", "run", "--limit", 3, "--device", "cpu", "--json")["traces"] == 3
    manifest = Run("run").manifest
    assert (manifest.settings.seed, manifest.agent, manifest.task_settings["examples"]) == (7, "oracle", False)
    assert "seed was 7, now 0" in cli(*RUN.split(), "--seed", 0, code=2)


def test_saved_turns_outlast_a_move(tmp_path, settings, model_folder):
    class Failing(Doubling):
        def note(self, event):
            super().note(event)
            if self.events.count("tool") == self.fails_at:
                raise InfrastructureError("gone")

    for Failing.fails_at, model in [(2, model_folder), (1, shutil.copytree(model_folder, tmp_path / "model"))]:
        with pytest.raises(InfrastructureError):
            run_task(Failing(), tmp_path / "run", settings(limit=1, model=str(model)))
        assert len(Checkpoint(Run(tmp_path / "run"), *Run(tmp_path / "run").manifest.plan).recover()) == 1


def test_a_released_memory_study_resumes_in_a_copy(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(unpack(tmp_path))
    save_released_model(tmp_path / "model")
    study = json.loads(Path("commands.json").read_text())["study"]
    assert cli(*study["command"].split(), "--json")["conditions"].keys() == study["printed"]["conditions"].keys()
    assert Run("study/pool").manifest.task_settings["data"] == str(tmp_path / "study/prompts/pool.json")


def test_a_run_keeps_its_commits_when_the_hubs_main_moves(tmp_path, model_folder):
    for name, seed in {"first": 0, "second": 1}.items():
        write_questions(tmp_path / name / "validation.jsonl", seed)
        (tmp_path / name / "README.md").write_text(CARD)
    edited = shutil.copytree(model_folder, tmp_path / "edited")
    (edited / "chat_template.jinja").write_text("Edited. " + (edited / "chat_template.jinja").read_text())
    models, datasets = [Path(model_folder)], [tmp_path / "first"]
    with serving({"some/model": models, "hotpotqa/hotpot_qa": datasets}) as address:

        def run(flags):
            command = "run hotpotqa --model some/model --agent oracle --device cpu --out run " + flags
            variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
            variables |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "cache"), "NO_PROXY": "127.0.0.1"}
            program = Path(sys.executable).with_name("rollprobe")
            done = subprocess.run([program, *command.split()], cwd=tmp_path, env=variables, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()

        run("--limit 1")
        models.append(edited)
        datasets.append(tmp_path / "second")
        run("--limit 2")
        run(f"--limit 3 --revision {commit_of(models[0])}")
    stored = Run(tmp_path / "run")
    assert (stored.manifest.revision, len(stored.ids())) == (commit_of(models[0]), 3)
    assert stored.manifest.pinned == {"revision": commit_of(datasets[0])}
