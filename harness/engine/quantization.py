"""The quantised checkpoints that the engine runs, all through transformers' own layers for them."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import Mxfp4Config

LIBRARIES = {"bitsandbytes": "bitsandbytes", "compressed-tensors": "compressed_tensors", "fp8": None, "mxfp4": None}
"""Each method, with the module that it needs."""
UNAPPLIED = ("kv_cache_scheme", "transform_config")
"""Settings of compressed-tensors that act where the engine or transformers would leave them out."""


def quantization_of(config: Any) -> str | None:
    """A short name for how the checkpoint is quantised. Raises `ValueError` if it cannot run here."""
    parts = (config, config.get_text_config(decoder=True))
    if not (settings := next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)):
        return None
    bits = 4 if settings.get("load_in_4bit") else 8 if settings.get("load_in_8bit") else None
    method = "bitsandbytes" if bits else settings.get("quant_method") or settings.get("producer", {}).get("name")
    if method not in LIBRARIES:
        raise ValueError(
            f"it is quantised with {method or 'an unnamed method'}; those that run: {', '.join(LIBRARIES)}"
        )
    if (library := LIBRARIES[method]) and not find_spec(library):
        raise ValueError(f"it is quantised with {method}, which is not installed: pip install {method}")
    if setting := next(filter(settings.get, UNAPPLIED), None):
        raise ValueError(f"the engine cannot run {method} with a {setting} exactly")
    if method == "bitsandbytes":
        return f"{method} {settings.get('bnb_4bit_quant_type', 'fp4') if bits == 4 else 'int8'}"
    return f"{method} {settings.get('format')}" if method == "compressed-tensors" else method


def loading_options(quantization: str | None) -> dict[str, Any]:
    # Packed MXFP4 would run in kernels downloaded from the hub, which replace the model's own experts.
    return {"quantization_config": Mxfp4Config(dequantize=True)} if quantization == "mxfp4" else {}


def check_unquantized(files: Iterable[Path]) -> None:
    """transformers would take 8-bit weights at face value if the configuration does not say how to scale them."""
    for file in files:
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                if name.endswith("weight") and (stored := tensors.get_slice(name).get_dtype())[:2] in (
                    "F8",
                    "I8",
                    "U8",
                ):
                    raise ValueError(
                        f"{name} is stored as {stored}, but config.json names no quantisation (as with ModelOpt); "
                        f"those that run: {', '.join(LIBRARIES)}"
                    )


@torch.no_grad()
def settle(model: Any) -> None:
    """Quantised layers unpack or repack their weights in their first pass. That must precede any twin of the model."""
    for module in model.modules():
        # bitsandbytes' kernel for such processors fails on other shapes, as of Gated DeltaNet's gates.
        if getattr(module, "support_avx512bf16_for_cpu", False) and module.out_features % 32:
            module.support_avx512bf16_for_cpu = False
    model(torch.zeros(1, 2, dtype=torch.int64, device=model.device), use_cache=False)


def precision_of(model: Any) -> torch.dtype:
    """The dtype whose tolerances apply. A layer that rounds its input is no more repeatable than bfloat16."""
    for module in model.modules():
        scheme = getattr(module, "quantization_scheme", None)
        own_kernel = type(module).__module__.startswith(("bitsandbytes.", "transformers.integrations.finegrained_fp8"))
        if own_kernel or (scheme and (scheme.input_activations or scheme.output_activations)):
            return torch.bfloat16
    return model.dtype
