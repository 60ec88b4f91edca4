"""`rollprobe check`, against the engine and the runs that it foretells."""

import json
import shutil

import pytest

from harness import CheckSettings, check_run, run_task
from harness.engine import Engine, EngineOptions, load_model
from harness.engine.outline import Outline
from harness.engine.pages import PAGE
from harness.engine.settings import ModelSpec
from tests.docker_support import IMAGE, copy_task, needs_docker
from tests.harness.doubling import Doubling
from tests.tiny import FAMILIES, tiny_model


def statuses(check):
    return {finding["topic"]: finding["status"] for finding in check["findings"]}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_outline_has_the_engines_sizes(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    model = load_model(str(tmp_path), device="cpu")
    cache = Engine(model, [0], EngineOptions(memory_gb=0.05)).cache
    outline = Outline.of(ModelSpec(model=str(tmp_path), device="cpu"))
    assert outline.weight_bytes == sum(weight.nbytes for weight in model.parameters())
    assert outline.costs.state_bytes == cache.slot_bytes
    assert outline.costs.cache_bytes(1) == sum(pool.page_bytes for pool in cache.pools) / PAGE


def test_it_needs_no_weights_and_foretells_the_runs_size(model_folder, settings, tmp_path):
    bare = shutil.copytree(model_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    task, usual = Doubling(), settings()
    turns = {"model": str(bare), "max_turns": 3, "reply_tokens": 40, "result_tokens": 20}
    check = check_run(task, CheckSettings(**dict(usual) | turns))
    assert check.ok and {finding.status for finding in check.findings} == {"ok"} and "correct = true" in str(check)
    assert task.events[-2:] == ["close", "task closed"] and check.forecast.traces_at_once == check.traces == 4
    run_task(task, tmp_path / "run", usual)
    size = sum(file.stat().st_size for file in (tmp_path / "run").glob("*/*"))
    assert 0.3 < 1e9 * check.forecast.run_folder_gb / size < 3


def test_a_low_turn_limit_is_not_blamed_on_the_grader(model_folder):
    assert "correct = true" in str(check_run(Doubling(), CheckSettings(model=str(model_folder), max_turns=1)))


def test_a_model_that_does_not_fit_and_a_tool_that_fails_are_both_found(model_folder, tmp_path):
    large = shutil.copytree(model_folder, tmp_path / "large")
    config = json.loads((large / "config.json").read_text())
    (large / "config.json").write_text(json.dumps(config | {"intermediate_size": 1 << 32}))
    check = check_run(Doubling(broken_tools=[0]), CheckSettings(model=str(large)))
    assert str(check).startswith("This run would not work. Failed: model, ") and "the sandbox is gone" in str(check)


@needs_docker
def test_the_sandbox_and_the_grader_are_tried(cli, model_folder, no_model, tmp_path, monkeypatch):
    command = ["check", "swebench-pro", "--model", model_folder, "--seconds", 600, "--out", tmp_path / "run", "--json"]
    command += ["--task", f"image={IMAGE}", "--task", f"cache={tmp_path}"]
    found = statuses(cli(*command))
    assert set(found.values()) == {"ok"} and {"containers", "images", "template", "grader", "time"} < set(found)
    broken = copy_task(tmp_path, files={"tests/test.sh": "echo no pytest; echo 0 >/logs/verifier/reward.txt"})
    check = cli(*command, "--data", broken, code=1)
    assert statuses(check)["grader"] == "failed" and "no pytest" in check["findings"][-1]["text"]
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    found = statuses(cli(*command, code=1))
    assert (found["setup"], found["grader"], found["model"]) == ("failed", "unknown", "ok")
    assert not (tmp_path / "run").exists()
