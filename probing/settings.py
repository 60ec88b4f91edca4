"""What a probe analysis can be asked for."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from probing.numbers import expanded

Pooling = Literal["mean", "max", "first", "last", "each"]
DirectionKind = Literal["probe", "top_k", "l1", "mean_difference"]
KindName = Literal["top_k", "ridge"]
ROUNDING_LOSS = 0.25
"""A change that rounding made this much shorter or longer is no longer the one that was asked for."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """A notebook shows a result as its command prints it."""
        printer.text(repr(self) if type(self).__str__ is BaseModel.__str__ else str(self))


class ProbeSettings(Record):
    label: str | None = Field(None, description="The label to predict. Needed if there are several.")
    threshold: float | None = Field(None, description="For a numeric label: values from here up are positive.")
    layers: tuple[int, ...] = Field((), description="Sweep only these layers.")
    positions: tuple[str, ...] = Field((), description="Sweep only these positions.")
    k: tuple[PositiveInt, ...] = Field((5, 10, 20, 50, 100, 200), min_length=1, description="Dimensions per probe.")
    pooling: Pooling = Field("mean", description="How a trace's vectors become a sample. Per-call labels use each.")
    up_to_turn: int | None = Field(None, ge=0, description="Use turns 0 to this one, of traces that go on.")
    split: Literal["instance", "group"] = Field("instance", description="With group, each fold leaves one group out.")
    folds: int = Field(4, ge=2, le=20, description="Folds when splitting by instance.")
    draws: int = Field(20, ge=1, le=1000, description="Random-K draws.")
    permutations: int = Field(199, ge=19, le=100_000, description="The most permutations to run.")
    compare: Literal["none", "best", "all"] = Field("best", description="The sites that also get L1 and PCA-K probes.")
    seed: int = Field(0, ge=0, description="Seed of folds, draws, permutations and intervals.")
    kinds: tuple[KindName, ...] = Field(("top_k", "ridge"), min_length=1, description="Probes to sweep.")
    control: tuple[str, ...] = Field((), description="More labels or columns that a probe must add to.")
    task_controls: bool = Field(True, description="Control for the task's own columns. On by default.")
    baseline: tuple[str, ...] = Field((), description="Numeric labels to compare with, as the text is.")

    @field_validator("layers", mode="before")
    @classmethod
    def _expanded(cls, given: Any) -> Any:
        return () if (layers := expanded(given)) == "all" else layers
