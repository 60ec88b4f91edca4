import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig
from transformers import AutoModelForCausalLM

from agents.errors import UserError
from harness.engine import load_model
from harness.engine.fingerprints import weight_hashes, weights_environment
from harness.engine.loaded_model import hub_commit, load_codec, load_weights, pinned_adapter
from harness.engine.scan import Scanner
from harness.engine.settings import ModelSpec
from harness.engine.token_pairs import TokenPair
from tests.harness.engine.checkpoints import TOKENS, captured, save_adapter
from tests.plain import plain_pass, relative_error
from tests.tiny import tiny_model, tiny_tokenizer, tiny_wrapper


def lora(**changes):
    return LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | changes)


def adapt(tmp_path, config, family="llama", size=0.05, dtype=torch.float32):
    """The folders of a base model and of an adapter for it, and PEFT's own model of both."""
    base, adapter = str(tmp_path / "base"), str(tmp_path / "adapter")
    tiny_model(family).to(dtype).save_pretrained(base)
    return base, adapter, save_adapter(AutoModelForCausalLM.from_pretrained(base), config, adapter, size)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", lora(target_modules=["q_proj", "embed_tokens", "lm_head"], use_rslora=True)),
        ("llama", lora(use_dora=True, modules_to_save=["lm_head"], task_type="CAUSAL_LM")),
        ("llama", IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
        ("qwen3_5_text", lora()),
        ("qwen3_moe", lora(target_modules=["q_proj"], target_parameters=["experts.down_proj"])),
    ],
)
def test_an_adapter_equals_the_merged_model(family, config, tmp_path):
    base, adapter, adapted = adapt(tmp_path, config, family)
    model, (expected, logprobs) = load_model(base, adapter=adapter), plain_pass(adapted.merge_and_unload(), TOKENS)
    assert relative_error(captured(model), expected) < 1e-4
    assert relative_error(plain_pass(tiny_model(family), TOKENS)[0], expected) > 0.02
    margin = Scanner(model).margins([TokenPair((*TOKENS[:9], 1), (*TOKENS[:9], 2))]).margins_CP[0, 0]
    assert margin == pytest.approx(float(logprobs[8, 1] - logprobs[8, 2]), abs=1e-3)


def test_an_adapter_too_small_to_merge_into_bfloat16_still_acts(tmp_path):
    base, adapter, adapted = adapt(tmp_path, lora(), size=1e-4, dtype=torch.bfloat16)
    before, merged = tiny_model("llama").bfloat16(), adapted.merge_and_unload()
    assert (merged.model.layers[0].mlp.up_proj.weight == before.model.layers[0].mlp.up_proj.weight).float().mean() > 0.7
    layer = load_model(base, "bfloat16", adapter=adapter).model.layers[0].mlp.up_proj
    assert (layer.get_delta_weight("default") != 0).all()
    assert torch.equal(layer.base_layer.weight, before.model.layers[0].mlp.up_proj.weight)


def test_an_adapter_finds_its_base_and_changes_the_hashes(tmp_path):
    base, adapter, _ = adapt(tmp_path, lora(), dtype=torch.bfloat16)
    found = weights_environment(load_model(adapter, "float32"))
    assert found == weights_environment(load_model(base, "float32", adapter=adapter))
    assert weight_hashes(load_model(adapter, "bfloat16")).items() <= found.items()
    assert not weight_hashes(load_model(base)).items() & found.items()
    settings = tmp_path / "adapter" / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"lora_alpha": 16}))
    assert weight_hashes(load_model(adapter))["all_weights"] != found["all_weights"]
    shutil.rmtree(base)
    with pytest.raises(UserError, match="--model BASE --adapter"):
        load_model(adapter)


def test_an_adapter_beside_the_weights_is_applied_only_on_request_and_once(tmp_path):
    base, adapter, adapted = adapt(tmp_path, lora())
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    with pytest.raises(UserError, match="holds both weights and an adapter"):
        load_model(base)
    expected = plain_pass(adapted.merge_and_unload(), TOKENS)[0]
    assert relative_error(captured(load_model(base, adapter=base)), expected) < 1e-4


def test_an_adapter_of_a_multimodal_model_reaches_its_text_model(tmp_path):
    wrapper = tiny_wrapper("qwen3_5")
    wrapper.save_pretrained(tmp_path / "base")
    merged = save_adapter(wrapper, lora(), tmp_path / "adapter").merge_and_unload()
    with torch.no_grad():
        expected = torch.stack(merged(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[1:4], dim=2)[0]
    model = load_model(str(tmp_path / "base"), adapter=str(tmp_path / "adapter"))
    assert relative_error(captured(model)[:, :3], expected) < 1e-4


def test_an_adapter_brings_its_tokens_and_template(tmp_path):
    base, adapter, tokenizer = str(tmp_path / "base"), str(tmp_path / "adapter"), tiny_tokenizer()
    tokenizer.save_pretrained(base)
    tiny_model("llama").save_pretrained(base)
    grown = AutoModelForCausalLM.from_pretrained(base)
    grown.resize_token_embeddings(260)
    merged = save_adapter(grown, lora(), adapter).merge_and_unload()
    spec = ModelSpec(model=base, adapter=adapter)
    assert relative_error(captured(load_weights(spec), [259, 3, 258]), plain_pass(merged, [259, 3, 258])[0]) < 1e-4

    assert load_codec(spec).tokenizer.chat_template == tokenizer.chat_template
    (tmp_path / "adapter" / "chat_template.jinja").write_text(own := "{# own #}" + tokenizer.chat_template)
    assert load_codec(spec).tokenizer.chat_template == own
    tokenizer.add_tokens(["<added>"])
    tokenizer.save_pretrained(adapter)
    assert "<added>" in load_codec(ModelSpec(model=adapter)).tokenizer.get_vocab()


def test_a_hub_adapter_is_pinned_to_its_commit(tmp_path, monkeypatch):
    base, adapter, adapted = adapt(tmp_path, lora())
    commit, repository = "c0ffee" + "0" * 34, tmp_path / "hub" / "models--someone--organism"
    shutil.copytree(adapter, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    pinned = pinned_adapter(ModelSpec(model=base, adapter="someone/organism"))
    assert pinned == f"someone/organism@{commit}" == pinned_adapter(ModelSpec(model=base, adapter=pinned))
    assert hub_commit(ModelSpec(model="someone/organism")) == commit
    expected = plain_pass(adapted.merge_and_unload(), TOKENS)[0]
    for model in (load_model(base, adapter=pinned), load_model("someone/organism", revision=commit)):
        assert relative_error(captured(model), expected) < 1e-4


def test_adapters_that_cannot_be_applied_whole_are_refused(tmp_path):
    base, adapter, adapted = adapt(tmp_path, lora())

    def refused(model, folder):
        with pytest.raises(UserError) as error:
            load_model(str(model), adapter=str(folder))
        assert "\n" not in str(error.value)
        return str(error.value)

    for name, changes in {
        "shallow": {"num_hidden_layers": 3},
        "deep": {"num_hidden_layers": 5},
        "wide": {"hidden_size": 96},
    }.items():
        tiny_model("llama", **changes).save_pretrained(tmp_path / name)
        assert "does not fit this model" in refused(tmp_path / name, adapter)
    adapted.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    assert "pickled weights are never read" in refused(base, tmp_path / "pickled")
    prompt = PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    save_adapter(tiny_model("llama"), prompt, tmp_path / "prompt")
    assert "PROMPT_TUNING does more than change weights" in refused(base, tmp_path / "prompt")
    save_adapter(tiny_model("llama"), lora(alora_invocation_tokens=[1], task_type="CAUSAL_LM"), tmp_path / "late")
    assert "alora_invocation_tokens" in refused(base, tmp_path / "late")
    assert "no adapter_config.json" in refused(base, base)
    assert "only one can be applied" in refused(adapter, adapter)
