"""A loaded model: its engine, its chat codec, and the environment that a run records."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer

from agents.codec import ChatCodec
from agents.errors import UserError
from agents.settings import AgentSettings
from harness.common.records import digest
from harness.engine.engine import Engine
from harness.engine.loading import load_model
from harness.engine.options import default_layers
from harness.engine.spec import ModelSpec, WeightSettings


def load_codec(spec: ModelSpec) -> ChatCodec:
    """The model's tokenizer and template, without its weights."""
    if spec.model.startswith(("/", ".", "~")) and not Path(spec.model).is_dir():
        raise UserError(f"cannot load model {spec.model!r}: there is no such folder")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            spec.model, revision=spec.revision, trust_remote_code=spec.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load model {spec.model!r}: {error}") from error
    return ChatCodec(tokenizer, AgentSettings(thinking=spec.thinking).template_options)


def load_weights(spec: WeightSettings) -> Any:
    return load_model(spec.model, spec.dtype, spec.device, spec.revision, spec.trust_remote_code)


def tokenizer_hash(codec: ChatCodec) -> str:
    return digest([codec.tokenizer.get_vocab(), codec.tokenizer.chat_template])


def hub_commit(spec: WeightSettings) -> str | None:
    if Path(spec.model).exists():
        return None
    config = try_to_load_from_cache(spec.model, "config.json", revision=spec.revision)
    return Path(config).parent.name if isinstance(config, str) else spec.revision


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    codec: ChatCodec
    revision: str | None
    """The hub commit that the weights came from; None for a folder."""

    @classmethod
    def load(cls, spec: ModelSpec, more_layers: Iterable[int] = (), *, capture_only: bool = False) -> Self:
        """With `capture_only` it cannot sample, and each pass stops at the deepest layer."""
        codec, weights = load_codec(spec), load_weights(spec)
        layers = {*more_layers, *(spec.layers or default_layers(weights.config.num_hidden_layers))}
        return cls(Engine(weights, sorted(layers), spec, capture_only=capture_only), codec, hub_commit(spec))

    @cached_property
    def environment(self) -> dict[str, str]:
        return self.engine.environment() | {"tokenizer": tokenizer_hash(self.codec)}

    def fitted(self, settings: AgentSettings) -> AgentSettings:
        """The settings with the model's own context limit, so that reaching it is a stop reason and not an error."""
        limit = min(settings.max_context or self.engine.max_context, self.engine.max_context)
        return settings.model_copy(update={"max_context": limit})
