"""Settings of the engine."""

from collections.abc import Iterable

from pydantic import Field

from agents.errors import UserError
from agents.trace import Record


class EngineOptions(Record):
    """These change speed and memory use. They change results by rounding only."""

    max_sequences: int = Field(32, ge=1, description="Sequences computed together.")
    memory_gb: float | None = Field(
        None, gt=0, description="Memory of each device for caches and recurrent state. Default: what is free."
    )
    swap_gb: float | None = Field(
        None,
        ge=0,
        description="Host memory for evicted sequences; past it they are computed again. "
        "Default: half of what is free with a GPU, none without.",
    )
    step_tokens: int | None = Field(
        None, ge=1, description="Prompt tokens in one forward pass. Default: 4096 on a GPU, 512 on a CPU."
    )


def default_layers(block_count: int) -> list[int]:
    """The blocks that end at the same relative depths as blocks 11, 23, 31, 43 and 55 of 64."""
    return sorted({max(round((layer + 1) * block_count / 64) - 1, 0) for layer in (11, 23, 31, 43, 55)})


def check_layers(layers: Iterable[int], block_count: int) -> None:
    if wrong := [layer for layer in layers if not 0 <= layer < block_count]:
        raise UserError(f"no layer {wrong[0]}: the model has layers 0 to {block_count - 1}")
