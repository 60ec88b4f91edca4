import shutil
from functools import partial

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from agents.errors import UserError
from harness.engine import load_model
from harness.engine.fingerprints import weight_hashes, weights_environment
from tests.harness.engine.checkpoints import (
    TOKENS,
    captured,
    rewrite,
    save_adapter,
    save_bitsandbytes,
    save_compressed,
    save_fp8,
)
from tests.plain import plain_pass, relative_error
from tests.tiny import tiny_model, tiny_wrapper


def compressed(preset):
    return partial(save_compressed, scheme=preset_name_to_scheme(preset, ["Linear"]))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Wide enough for the libraries' usual blocks, even in Gated DeltaNet's gates."""
    folder = tmp_path_factory.mktemp("hybrid")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "linear_num_value_heads": 32, "linear_value_head_dim": 8}
    tiny_model("qwen3_5_text", **sizes).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("save", "name", "tolerance"),
    [
        (save_fp8, "fp8", 1e-5),
        (compressed("W4A16"), "compressed-tensors pack-quantized", 1e-5),
        (partial(save_bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4"), "bitsandbytes nf4", 0.02),
        (partial(save_bitsandbytes, load_in_8bit=True), "bitsandbytes int8", 0.05),
        (compressed("W8A8"), "compressed-tensors int-quantized", 0.05),
    ],
)
def test_a_quantised_hybrid_equals_transformers_own_pass(save, name, tolerance, hybrid, tmp_path):
    save(hybrid, tmp_path)
    model = load_model(str(tmp_path), "float32", "cpu")
    before = weights_environment(model)
    expected = plain_pass(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), TOKENS)[0]
    assert ((captured(model) - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < tolerance
    assert before["quantization"] == name
    assert weights_environment(model) == before


def test_a_multimodal_checkpoint_keeps_its_unquantised_layers(tmp_path):
    tiny_wrapper("qwen3_5").save_pretrained(tmp_path / "whole")
    kept = ["lm_head", "model.visual", "model.language_model.layers.0.linear_attn.in_proj_a"]
    save_bitsandbytes(
        tmp_path / "whole", tmp_path, AutoModelForImageTextToText, load_in_8bit=True, llm_int8_skip_modules=kept
    )
    with torch.no_grad():
        stock = AutoModelForImageTextToText.from_pretrained(tmp_path)(torch.tensor([TOKENS]), output_hidden_states=True)
    assert relative_error(captured(load_model(str(tmp_path), "float32", "cpu"))[:, 2], stock.hidden_states[3][0]) < 0.1


def test_mxfp4_experts_are_unpacked(tmp_path):
    model, values = tiny_model("gpt_oss"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def pack(stored):
        for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = stored.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
            stored[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            stored[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)
            model.get_parameter(name).copy_(torch.cat([values, -values])[codes.long()].flatten(2).mT / 32)
        return stored

    model.save_pretrained(tmp_path)
    rewrite(tmp_path, pack, quantization_config={"quant_method": "mxfp4"})
    assert relative_error(captured(load_model(str(tmp_path), "float32")), plain_pass(model, TOKENS)[0]) < 1e-4


@pytest.mark.parametrize("save", [partial(save_bitsandbytes, load_in_4bit=True), compressed("W4A16"), save_fp8])
def test_an_adapter_on_quantised_weights(save, hybrid, tmp_path):
    base, adapter = str(tmp_path / "base"), str(tmp_path / "adapter")
    save(hybrid, base)
    stock = AutoModelForCausalLM.from_pretrained(base)
    if hasattr(stock, "ct_decompress_hook"):
        plain_pass(stock, TOKENS)
    save_adapter(stock, LoraConfig(r=4, target_modules="all-linear"), adapter)
    model, expected = load_model(adapter, "float32", "cpu"), plain_pass(stock, TOKENS)[0]
    assert ((captured(model) - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.02
    assert relative_error(captured(bare := load_model(base, "float32", "cpu")), expected) > 0.2
    assert not weight_hashes(model).items() & weight_hashes(bare).items()


def test_one_changed_scale_changes_the_hash_and_a_dtype_does_not(hybrid, tmp_path):
    save_fp8(hybrid, tmp_path)
    [before] = {weight_hashes(load_model(str(tmp_path), dtype))["all_weights"] for dtype in ("float32", "float16")}

    def change(stored):
        stored["model.layers.1.mlp.up_proj.weight_scale_inv"][1, 1] *= 1.0001
        return stored

    rewrite(tmp_path, change)
    assert weight_hashes(load_model(str(tmp_path)))["all_weights"] != before


@pytest.mark.parametrize(
    ("settings", "scales", "message"),
    [
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, True, "quantised with modelopt"),
        (None, True, "would go unused, such as model.layers.0.mlp.up_proj.weight_scale"),
        (None, False, "stored as F8_E4M3"),
        ({"quant_method": "awq", "bits": 4}, False, "quantised with awq"),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}, False, "kv_cache_scheme"),
    ],
)
def test_other_methods_get_one_line(settings, scales, message, hybrid, tmp_path):
    def as_modelopt(stored):
        scale = (weight := stored[name := "model.layers.0.mlp.up_proj.weight"]).abs().max() / 448
        return stored | {name: (weight / scale).to(torch.float8_e4m3fn)} | ({f"{name}_scale": scale} if scales else {})

    shutil.copytree(hybrid, tmp_path, dirs_exist_ok=True)
    rewrite(tmp_path, as_modelopt, **({"quantization_config": settings} if settings else {}))
    with pytest.raises(UserError, match=message) as error:
        load_model(str(tmp_path))
    assert "\n" not in str(error.value)


def test_a_missing_library_is_named(hybrid, tmp_path, monkeypatch):
    shutil.copytree(hybrid, tmp_path, dirs_exist_ok=True)
    rewrite(tmp_path, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    monkeypatch.setattr("harness.engine.quantization.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install bitsandbytes"):
        load_model(str(tmp_path))
