"""The batching engine. Names load on first use, so that its options can be read without importing torch."""

from typing import TYPE_CHECKING

from harness.engine.options import EngineOptions, default_layers
from probing.lazy import lazy_exports

if TYPE_CHECKING:
    from harness.engine.engine import Engine
    from harness.engine.interventions import Add, Applied, Erase, Intervention, Replace, Skip
    from harness.engine.loading import load_model
    from harness.engine.reference import plain_residuals
    from harness.engine.sequence import Sequence

_HOMES = {
    "Engine": "engine",
    "Sequence": "sequence",
    "load_model": "loading",
    "plain_residuals": "reference",
} | dict.fromkeys(["Add", "Applied", "Erase", "Intervention", "Replace", "Skip"], "interventions")

__all__ = [
    "Add",
    "Applied",
    "Engine",
    "EngineOptions",
    "Erase",
    "Intervention",
    "Replace",
    "Sequence",
    "Skip",
    "default_layers",
    "load_model",
    "plain_residuals",
]
__getattr__ = lazy_exports(__name__, _HOMES)
