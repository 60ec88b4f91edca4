"""The quantised checkpoints that the engine runs, all through transformers' own layers for them."""

import logging
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils.quantization_config import Mxfp4Config

from harness.engine.reference import plain_logprobs

LIBRARIES = {"bitsandbytes": "bitsandbytes", "compressed-tensors": "compressed_tensors", "fp8": None, "mxfp4": None}
"""Each method, with the module that it needs."""
EIGHT_BITS = torch.float8_e4m3fn
"""The precision of a model whose layers round their inputs to 8 bits, of whichever kind."""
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


def names_wrapped_layers(quantization: str | None) -> bool:
    """Whether a multimodal checkpoint must load whole, for the list of layers left unquantised to find them.

    Only for `fp8` does transformers translate that list to the names of the text model alone.
    """
    return quantization not in (None, "fp8")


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


def unpack(model: Any, quantization: str) -> None:
    """compressed-tensors gives its layers ordinary weights in their first pass, and an adapter needs those."""
    if quantization.startswith("compressed-tensors"):
        plain_logprobs(model, [0, 0])


def settle(model: Any) -> None:
    """The first pass, in which layers load their kernels and may repack their weights.

    It must precede any twin of the model, and follow any adapter: loading one corrupts repacked 4-bit weights.
    """
    for module in model.modules():
        # bitsandbytes' kernel for such processors fails on other shapes, as of Gated DeltaNet's gates.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            fits = not module.out_features % 32 and not module.in_features % module.weight.quant_state.blocksize
            module.support_avx512bf16_for_cpu = fits
    # It would say at every product that it rounds its input.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    plain_logprobs(model, [0, 0])
    if precision_of(model) == EIGHT_BITS:
        logging.getLogger(__name__).warning(
            "this model rounds its activations to 8 bits, so a vector can move by several percent with its batch"
        )


def precision_of(model: Any) -> torch.dtype:
    """The dtype whose tolerances apply: the coarsest to which a layer rounds its input."""
    kinds = {type(module).__name__ for module in model.modules()}
    schemes = filter(None, (vars(module).get("quantization_scheme") for module in model.modules()))
    if kinds & {"FP8Linear", "Linear8bitLt"} or any(
        each.input_activations or each.output_activations for each in schemes
    ):
        return EIGHT_BITS
    return torch.bfloat16 if "Linear4bit" in kinds else model.dtype
