import json
import subprocess
import sys
from pathlib import Path

import pytest

from probing import ActivationDataset
from tests.tiny import SHARED_DATA

TASK = "tests.harness.doubling:Doubling"


def test_flags_win_over_the_config_file(tmp_path, model_folder, cli):
    config = tmp_path / "run.toml"
    text = f"model = '{model_folder}'\nagent = 'oracle'\nseed = 3\nlayers = [0]\n[task]\ncount = 3\nsleep = 0.001\n"
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = ("--layers", "2,1", "--task", "count=1", "--positions", "pre_tool", "--json")
    assert cli("run", TASK, "--config", config, "--out", tmp_path / "run", *flags)["traces"] == 1
    manifest = json.loads((tmp_path / "run" / "manifest.json").read_text())
    assert (manifest["layers"], manifest["settings"]["seed"], manifest["task_settings"]["sleep"]) == ([1, 2], 3, 0.001)
    assert cli("audit", tmp_path / "run", "--json")["captures"] == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"run {TASK} --out run", "model is required"),
        (f"run {TASK} --out run --model m --limit 0", "limit = '0'"),
        (f"run {TASK} --out run --model m --layers a", "'a' is neither a number"),
        (f"run {TASK} --out run --model m --task cuont=1", "unknown key cuont (expected count)"),
        (f"run {TASK} --out run --model m --task count", "KEY=VALUE"),
        (f"run {TASK} --out run --model m --agent scripted", "--script"),
        (f"run {TASK} --out run --config typo.toml", "unknown key modle (expected model)"),
        (f"run {TASK} --out run --config absent.toml", "absent.toml"),
        ("run hotpot --out run --model m", "choose hotpotqa"),
        ("run json:loads --out run --model m", "not a subclass"),
        ("run hotpotqa --out run --model m --data absent.json", "absent.json"),
        ("audit .", "is not a run"),
        ("grade run", "is not a run"),
        ("export run --out x", "is not a run"),
    ],
)
def test_bad_input_exits_2_before_anything_is_loaded_or_written(
    tmp_path, monkeypatch, cli, no_model, arguments, message
):
    monkeypatch.chdir(tmp_path)
    Path("typo.toml").write_text("modle = 'm'")
    assert message in cli(*arguments.split(), code=2)
    assert [path.name for path in tmp_path.iterdir()] == ["typo.toml"]


def test_commands_without_a_model_import_no_torch(run_path, tmp_path):
    commands = [["label", run_path], ["grade", run_path], ["export", run_path, "--out", tmp_path / "out"]]
    script = f"""
import sys
from harness.cli import app
app(["run", "--help"], standalone_mode=False)
assert not {{"numpy", "pyarrow"}} & set(sys.modules)
assert not app({["export", str(run_path), "--format", "atif", "--out", str(tmp_path / "atif")]}, standalone_mode=False)
assert "pyarrow" not in sys.modules
for command in {[list(map(str, command)) for command in commands]}:
    assert not app(command, standalone_mode=False)
assert not {{"torch", "transformers", "sklearn"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the HotpotQA sample")
def test_score_equals_the_official_scorer(cli):
    folder = SHARED_DATA / "hotpotqa"
    files = ("--data", folder / "dev_distractor.json", "--predictions", folder / "predictions.json")
    expected = json.loads((folder / "predictions_scores.json").read_text())
    assert cli("score", "hotpotqa", *files, "--json") == pytest.approx(expected)


def test_new_processes_write_and_read_a_bfloat16_run(model_folder, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello", "label": 1}')
    for command in (
        f"capture prompts.jsonl --model {model_folder} --dtype bfloat16 --device cpu --out run",
        "export run --format parquet --out exported",
    ):
        program = Path(sys.executable).with_name("rollprobe")
        done = subprocess.run([program, *command.split()], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and "leaked" not in done.stderr, done.stderr
    exported = ActivationDataset.read_parquet(tmp_path / "exported" / "activations.parquet")
    assert exported.environment["dtype"] == "bfloat16" and exported.read(exported.rows_at(exported.sites[0])).any()
