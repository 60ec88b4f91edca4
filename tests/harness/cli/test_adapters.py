"""A run remembers its adapter, and knows a model by all its weights."""

import shutil
from pathlib import Path

import pytest
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from harness import Run
from tests.harness.engine.checkpoints import rewrite, save_adapter

RUN = "run tests.harness.doubling:Doubling --agent oracle --layers 1 --device cpu --out run"
REPLAY = "replay run --kind random_dense --layer 1 --position pre_tool --alpha 0 --limit 1 --device cpu --out replay"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_later_commands_use_the_runs_adapter(cli, model_folder):
    save_adapter(AutoModelForCausalLM.from_pretrained(model_folder), LoraConfig(target_modules="all-linear"), "lora")
    assert cli(*RUN.split(), "--model", model_folder, "--adapter", "lora", "--limit", 1, "--json")["adapter"]
    assert cli(*RUN.split(), "--limit", 2, "--json")["traces"] == 2
    cli("recapture", "run", "--layers", 2, "--device", "cpu")
    cli(*REPLAY.split())
    assert Run("replay").manifest.environment == Run("run").manifest.environment
    Path("lora").rename("moved")
    assert "adapter" in cli("audit", "run", code=2)
    assert cli("audit", "run", "--adapter", "moved", "--json")["sound"]


def test_an_ablated_head_or_another_config_is_another_model(cli, model_folder):
    def ablate(tensors):
        tensors[next(name for name in tensors if "o_proj" in name)][:, 33:64] = 0
        return tensors

    cli(*RUN.split(), "--model", model_folder, "--limit", 1)
    rewrite(shutil.copytree(model_folder, "ablated"), ablate)
    assert "other weights" in cli("audit", "run", "--model", "ablated", code=2)
    rewrite(shutil.copytree(model_folder, "edited"), rms_norm_eps=0.1)
    assert "environment.config was" in cli(*RUN.split(), "--model", "edited", "--limit", 2, code=2)
