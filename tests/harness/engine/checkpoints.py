"""Adapters and quantised checkpoints, written by the libraries that people make them with, and a way to run them."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config

from harness.engine import Engine, EngineOptions
from harness.engine.anatomy import blocks_of
from tests.plain import random_tokens, together

TOKENS = random_tokens(70, 0)
KEPT = ["lm_head", "re:.*mlp.gate$"]


def captured(model, tokens=TOKENS):
    """The engine's residuals [tokens, blocks, width], computed in several steps."""
    sequence = Engine(model, range(len(blocks_of(model))), EngineOptions(memory_gb=0.5, step_tokens=30)).sequence()
    sequence.append(tokens, hold=range(len(tokens)))
    together(sequence.capture(range(len(tokens))))
    return torch.stack(list(sequence.captured.values()))


def rewrite(folder, tensors=lambda stored: stored, **settings):
    """Change a checkpoint's tensors by a function, and its configuration by keywords."""
    weights, config = Path(folder, "model.safetensors"), Path(folder, "config.json")
    save_file(tensors({name: each.clone() for name, each in load_file(weights).items()}), weights, {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def save_adapter(model, config, folder, size=0.05):
    """Adapts `model` in place with random weights, and gives the PEFT model."""
    from peft import get_peft_model

    torch.manual_seed(1)
    adapted = get_peft_model(model, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()


def save_bitsandbytes(source, folder, auto_class=AutoModelForCausalLM, **settings):
    config = BitsAndBytesConfig(**settings)
    auto_class.from_pretrained(source, quantization_config=config, device_map="cpu").save_pretrained(folder)


def save_compressed(source, folder, scheme):
    """Round to nearest, with a preset scheme of compressed-tensors."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = AutoModelForCausalLM.from_pretrained(source)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group": scheme}, ignore=KEPT))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.data.view(*module.weight_scale.shape, -1)
            module.weight_scale.data = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def save_fp8(source, folder, block=32):
    """transformers quantises a whole model to FP8 only on a GPU, so this applies its operation to each matrix."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = FineGrainedFP8Config(weight_block_size=(block, block), modules_to_not_convert=["in_proj_a", "in_proj_b"])
    operation = Fp8Quantize(FineGrainedFP8HfQuantizer(config))

    def quantize(stored):
        for name, weight in list(stored.items()):
            if "proj" in name and weight.ndim == 2 and not len(weight) % block:
                stored |= operation.convert({name: [weight]})
        return stored

    shutil.copytree(source, folder, dirs_exist_ok=True)
    rewrite(folder, quantize, quantization_config=config.to_dict())
