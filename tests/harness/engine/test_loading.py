import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from agents.errors import UserError
from harness.engine import Engine, EngineOptions, default_layers, load_model, plain_residuals
from harness.engine.loading import DTYPES, fingerprint
from tests.plain import plain_pass, random_tokens, relative_error, together
from tests.tiny import SMOLLM, tiny_config, tiny_model


def captured(model, tokens, layers):
    sequence = Engine(model, layers, EngineOptions(memory_gb=0.5)).sequence()
    sequence.append(tokens, hold=range(len(tokens)))
    together(sequence.capture(range(len(tokens) - 1)))
    together(sequence.compute(len(tokens)))
    return torch.stack(list(sequence.captured.values()))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_multimodal_checkpoint_runs_as_its_text_model(family, tmp_path, device):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(family, text_config=tiny_config(f"{family}_text").to_dict(), vision_config=vision)
    wrapper, tokens = AutoModelForImageTextToText.from_config(config).eval(), random_tokens(90, 0)
    wrapper.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = wrapper(torch.tensor([tokens]), output_hidden_states=True).hidden_states[1:4]
    ours = captured(load_model(str(tmp_path), "float32", device), tokens, [0, 1, 2])
    assert relative_error(ours, torch.stack(expected, dim=2)[0, :-1]) < 1e-4


def test_a_real_model_equals_its_plain_pass():
    model, tokens, layers = load_model(SMOLLM, "float32", "cpu"), random_tokens(80, 0, 40_000), default_layers(30)
    expected = plain_pass(model, tokens)[0][:-1, layers]
    assert relative_error(captured(model, tokens, layers), expected) < 1e-4
    assert relative_error(plain_residuals(model, tokens, layers, range(79)), expected) < 1e-4


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AutoConfig.for_model("mamba"), "'mamba' architecture"),
        (tiny_config("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "'dynamic' rotary"),
    ],
)
def test_what_cannot_run_exactly_is_refused_by_name(config, message, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        load_model(str(tmp_path))


def test_a_checkpoint_with_missing_weights_is_refused(tmp_path):
    tiny_model("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    tiny_config("llama").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="lacks 18 of its weights"):
        load_model(str(tmp_path))


def test_the_fingerprint_tells_weights_apart_and_not_dtypes(tmp_path):
    model = tiny_model("llama").bfloat16()
    next(model.parameters()).data.mul_(1e-4)  # Too small for float16 to hold exactly.
    model.save_pretrained(tmp_path)
    found = {fingerprint(load_model(str(tmp_path), dtype, "cpu")) for dtype in DTYPES}
    assert found == {fingerprint(model)} != {fingerprint(tiny_model("llama"))}


def test_default_layers_keep_their_relative_depth():
    assert default_layers(64) == [11, 23, 31, 43, 55]
    assert default_layers(32) == [5, 11, 15, 21, 27]
    assert default_layers(1) == [0]
