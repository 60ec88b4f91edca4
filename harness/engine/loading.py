"""Loads a stock transformers model, and refuses those that the engine cannot run exactly."""

import gc
import hashlib
import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from agents.errors import UserError
from harness.engine.anatomy import blocks_of as blocks_of, twin_of as twin_of
from harness.engine.survey import check_config

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    name: str,
    dtype: str | None = None,
    device: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Load a causal language model from the hub or a folder; of a multimodal checkpoint, its text model.

    The default device is the GPU if there is one; `all` spreads the blocks over every GPU. The default dtype is the
    checkpoint's, except on a CPU with no instructions for it, where float32 is many times faster.
    """
    if dtype is not None and dtype not in DTYPES:
        raise UserError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPES)}")
    place = _placement(device)
    # oneDNN keeps code and buffers for 1,024 shapes by default, and ragged batches would fill that with 600 MB.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "192")
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(name, **source)
        text_config = config.get_text_config(decoder=True)
        check_config(config)
        precision = (
            DTYPES[dtype] if dtype else _default_dtype(text_config.dtype or config.dtype, place["device_map"] == "cpu")
        )
        # By default transformers would download compiled kernels from the hub and run them.
        safe = {"use_safetensors": True, "use_kernels": False}
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=precision, output_loading_info=True, **place, **safe, **source
        )
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load model {name!r}: {error}") from error
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"model {name!r} does not fit on this GPU; the device `all` spreads it over all of them"
        ) from error
    model, report = loaded
    if any(weight.is_meta for weight in model.parameters()):
        raise UserError(f"model {name!r} does not fit on this machine's GPUs")
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"model {name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model.eval().requires_grad_(False)


def _placement(device: str | None) -> dict[str, Any]:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    gpus = range(torch.cuda.device_count())
    choices = ["cpu", "cuda", *(f"cuda:{index}" for index in gpus), "all"] if gpus else ["cpu"]
    if device not in choices:
        raise UserError(f"device {device!r} is not available; choose from {', '.join(choices)}")
    if device != "cpu":
        # An earlier engine of this process is a cycle of references, and holds the whole card until it is collected.
        gc.collect()
        torch.cuda.empty_cache()
    if device == "all":
        return {"device_map": "balanced", "max_memory": {index: torch.cuda.mem_get_info(index)[0] for index in gpus}}
    return {"device_map": device}


def _default_dtype(stored: torch.dtype | None, on_cpu: bool) -> torch.dtype:
    native = not on_cpu or (stored == torch.bfloat16 and cpu_has_bfloat16())
    return stored if stored in DTYPES.values() and stored and native else torch.float32


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001


def fingerprint(model: Any) -> str:
    """A hash of 1,024 evenly spaced values of every weight, cut to what both 16-bit types hold.

    So it is the same in every dtype, unless a float32 checkpoint was rounded to float16 on loading.
    """
    samples = [weight.flatten()[:: max(weight.numel() // 1024, 1)].bfloat16().cpu() for weight in model.parameters()]
    return hashlib.sha256(torch.cat(samples).detach().half().numpy().tobytes()).hexdigest()[:16]


def weights_environment(model: Any) -> dict[str, str]:
    """Which weights these are, in what precision, and on what kind of device."""
    return {
        "weights": fingerprint(model),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "cpu",
    }
