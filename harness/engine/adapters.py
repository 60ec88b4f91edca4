"""Applies a PEFT adapter.

It is never merged: a LoRA's change to a weight is often smaller than the step between two 16-bit or quantised values.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import safe_open

from harness.engine.sources import Repository, reading

ADAPTER_WEIGHTS = "adapter_model.safetensors"
OUTSIDE_THE_BLOCKS = {"ADAPTION_PROMPT", "POLY", "XLORA"}
"""Like prompt learning, these act through PEFT's own forward pass, which the engine does not run."""
UNSUPPORTED_SETTINGS = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")
PROVENANCE = {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"}
"""Settings that change no result."""


class Adapter:
    def __init__(self, repository: Repository) -> None:
        """Reads and checks the adapter's files, so that a bad one is refused before the base model loads."""
        from peft import PeftConfig

        self._what = f"adapter {repository.name!r}"
        with reading(self._what):
            self._settings = repository.adapter_config() or {}
            if not (weights := repository.file(ADAPTER_WEIGHTS)):
                raise FileNotFoundError(f"it has no {ADAPTER_WEIGHTS}, and pickled weights are never read")
            self._weights: Path = weights
            self._config = PeftConfig.from_pretrained(str(weights.parent))
            self.kind = self._settings["peft_type"]
            if self._config.is_prompt_learning or self.kind in OUTSIDE_THE_BLOCKS:
                raise ValueError(f"{self.kind} does more than change weights, so the engine cannot run it exactly")
            if setting := next(filter(self._settings.get, UNSUPPORTED_SETTINGS), None):
                raise ValueError(f"the engine cannot run an adapter with {setting} exactly")
            if (task := self._settings.get("task_type")) not in (None, "CAUSAL_LM"):
                raise ValueError(f"it was trained for {task}, not as a causal language model")
            with safe_open(weights, "pt") as tensors:
                self._shapes = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118

    @property
    def needs_wrapper(self) -> bool:
        """Whether it names its layers as they are inside a multimodal model."""
        return any(".language_model." in name for name in self._shapes)

    def apply(self, model: Any) -> None:
        """In place. Every tensor of the adapter must find its layer, and every adapted layer its tensors."""
        from peft import PeftModel

        with reading(self._what):
            self._fit_vocabulary(model)
            folder = str(self._weights.parent)
            try:
                PeftModel.from_pretrained(model, folder, torch_device="cpu", strict_adapter_check="error")
            except RuntimeError as error:
                raise ValueError(f"it does not fit this model: {error}") from error

    def digest(self) -> str:
        """Of the weights and of the settings, such as `lora_alpha`. PEFT writes its sets in any order."""
        settings = {
            name: sorted(value, key=str) if isinstance(value, list) and "modules" in name else value
            for name, value in self._settings.items()
            if name not in PROVENANCE
        }
        with self._weights.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(json.dumps(settings, sort_keys=True).encode())
        return digest.hexdigest()[:16]

    def _fit_vocabulary(self, model: Any) -> None:
        """An adapter that added tokens brings whole embeddings, with more rows than the base model's."""
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        names = [name for name, module in model.named_modules() if module in ends]
        shapes = {name.replace(".base_layer.", "."): shape for name, shape in self._shapes.items()}
        rows = {shapes.get(f"base_model.model.{name}.weight", [None])[0] for name in names}
        if len(rows) == 1 and (count := rows.pop()) and count != len(ends[0].weight):
            model.resize_token_embeddings(count, mean_resizing=False)
