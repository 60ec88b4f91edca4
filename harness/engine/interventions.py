"""Changes to the residual stream.

Every kind is a case of one formula, so a batch in which each sequence has its own is a few tensor operations:

    h' = keep * h + bypass * x + (constant + per_norm * |h| + h . read) * write

where x is the block's input and h its output. It is computed in float32 and rounded once.
"""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from agents.errors import UserError

Vector = Tensor | ArrayLike


class Applied(NamedTuple):
    """What an intervention did to one token, as Euclidean norms."""

    before: float
    after: float
    intended: float
    """Of the change computed in float32."""
    change: float
    """Of the change left after rounding to the model's dtype. It can be 0 when `intended` is not."""


@dataclass(frozen=True, eq=False)
class Intervention(ABC):
    """Acts on the output of block `layer`, at the token indices from `start` up to `stop` (None: all that follow)."""

    layer: int
    _: KW_ONLY
    start: int = 0
    stop: int | None = None

    @abstractmethod
    def terms(self, width: int) -> Tensor:
        """The formula's coefficients, as `pack_terms` lays them out."""


@dataclass(frozen=True, eq=False)
class Add(Intervention):
    """h + alpha * u, for the unit vector u along `direction`; if `relative`, h + alpha * |h| * u."""

    direction: Vector
    alpha: float
    relative: bool = False

    def terms(self, width: int) -> Tensor:
        unit = _unit(self.direction, width)
        if self.relative:
            return pack_terms(width, write=unit, per_norm=self.alpha)
        return pack_terms(width, write=unit, constant=self.alpha)


@dataclass(frozen=True, eq=False)
class Erase(Intervention):
    """h - u * ((h - center) . r) / (u . r): the projection along `direction` u after which `reader` r reads nothing.

    Without a reader it is orthogonal (r = u). LEACE for a binary concept is the case with one.
    """

    direction: Vector
    center: Vector | None = None
    reader: Vector | None = None

    def terms(self, width: int) -> Tensor:
        unit = _unit(self.direction, width)
        read = unit if self.reader is None else _unit(self.reader, width)
        read = read / (read @ unit)
        offset = 0.0 if self.center is None else float(_finite(self.center, width) @ read)
        return pack_terms(width, write=unit, read=-read, constant=offset)


@dataclass(frozen=True, eq=False)
class Replace(Intervention):
    """Puts `vector` in the place of h."""

    vector: Vector

    def terms(self, width: int) -> Tensor:
        return pack_terms(width, keep=0.0, write=_finite(self.vector, width), constant=1.0)


@dataclass(frozen=True, eq=False)
class Skip(Intervention):
    """Passes the block's input on in the place of its output."""

    def terms(self, width: int) -> Tensor:
        return pack_terms(width, keep=0.0, bypass=1.0)


def pack_terms(
    width: int,
    *,
    keep: float = 1.0,
    bypass: float = 0.0,
    constant: float = 0.0,
    per_norm: float = 0.0,
    read: Tensor | None = None,
    write: Tensor | None = None,
) -> Tensor:
    """One row of coefficients. The defaults change nothing."""
    vectors = [torch.zeros(width) if vector is None else vector for vector in (read, write)]
    terms = torch.cat([torch.tensor([keep, bypass, constant, per_norm], dtype=torch.float32), *vectors])
    if not terms.isfinite().all():
        raise UserError("an intervention's strength is not finite")
    return terms


def apply_terms(input_TD: Tensor, output_TD: Tensor, terms_TC: Tensor) -> tuple[Tensor, Tensor]:
    """The changed output, and the fields of `Applied` for each row."""
    width = output_TD.shape[-1]
    keep, bypass, constant, per_norm, read, write = terms_TC.split([1, 1, 1, 1, width, width], dim=-1)
    old = output_TD.float()
    norm = old.norm(dim=-1, keepdim=True)
    amount = constant + per_norm * norm + (old * read).sum(-1, keepdim=True)
    exact = keep * old + bypass * input_TD + amount * write
    rounded = exact.to(output_TD.dtype)
    new = rounded.float()
    return rounded, torch.stack([old, new, exact - old, new - old], dim=1).norm(dim=-1)


def _finite(vector: Vector, width: int) -> Tensor:
    values = (vector.detach() if isinstance(vector, Tensor) else torch.tensor(vector)).float().cpu()
    if values.shape != (width,):
        raise UserError(f"the model's residual has width {width}, but the vector has shape {tuple(values.shape)}")
    if not values.isfinite().all():
        raise UserError("the vector holds NaN or infinity")
    return values


def _unit(vector: Vector, width: int) -> Tensor:
    values = _finite(vector, width).double()
    if not values.any():
        raise UserError("the direction is zero")
    return (values / values.norm()).float()
