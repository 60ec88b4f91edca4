"""A loaded model: its engine, its chat codec, and the environment that a run records."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer

from agents.codec import ChatCodec
from agents.errors import UserError
from agents.settings import AgentSettings
from harness.engine import Engine, default_layers, load_model
from harness.records import digest
from harness.settings import AssessSettings, CaptureSettings, ModelSettings, RunSettings, WeightSettings

CodecSettings = RunSettings | CaptureSettings | AssessSettings


def load_codec(settings: CodecSettings) -> ChatCodec:
    """The model's tokenizer and template, without its weights."""
    if settings.model.startswith(("/", ".", "~")) and not Path(settings.model).is_dir():
        raise UserError(f"cannot load model {settings.model!r}: there is no such folder")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            settings.model, revision=settings.revision, trust_remote_code=settings.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load model {settings.model!r}: {error}") from error
    return ChatCodec(tokenizer, AgentSettings(thinking=settings.thinking).template_options)


def load_weights(settings: WeightSettings) -> Any:
    return load_model(settings.model, settings.dtype, settings.device, settings.revision, settings.trust_remote_code)


def tokenizer_hash(codec: ChatCodec) -> str:
    return digest([codec.tokenizer.get_vocab(), codec.tokenizer.chat_template])


def hub_commit(settings: WeightSettings) -> str | None:
    if Path(settings.model).exists():
        return None
    config = try_to_load_from_cache(settings.model, "config.json", revision=settings.revision)
    return Path(config).parent.name if isinstance(config, str) else settings.revision


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    codec: ChatCodec
    revision: str | None
    """The hub commit that the weights came from; None for a folder."""

    @classmethod
    def load(cls, settings: CodecSettings, layers: Iterable[int] = (), *, capture_only: bool = False) -> Self:
        """A model that captures `layers` and those of its settings. The settings of a guard have none.

        With `capture_only` it cannot sample, and each pass stops at the deepest layer.
        """
        codec, weights = load_codec(settings), load_weights(settings)
        if isinstance(settings, ModelSettings):
            layers = [*layers, *(settings.layers or default_layers(weights.config.num_hidden_layers))]
        engine = Engine(weights, sorted(set(layers)), settings, capture_only=capture_only)
        return cls(engine, codec, hub_commit(settings))

    @property
    def environment(self) -> dict[str, str]:
        return self.engine.environment() | {"tokenizer": tokenizer_hash(self.codec)}

    @property
    def can_think(self) -> bool:
        return self.codec.can_think

    def fitted(self, settings: AgentSettings) -> AgentSettings:
        """The settings with the model's own context limit, so that reaching it is a stop reason and not an error."""
        limit = min(settings.max_context or self.engine.max_context, self.engine.max_context)
        return settings.model_copy(update={"max_context": limit})
