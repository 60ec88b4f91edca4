"""Whether two environments have the same model, whatever their devices and libraries."""

from collections.abc import Mapping
from typing import Any

from agents.errors import UserError

_DIFFERENCES = {"tokenizer": "another tokenizer or chat template", "weights": "other weights"}


def model_difference(recorded: Mapping[str, Any], found: Mapping[str, Any]) -> str | None:
    """What `recorded` has that `found` has not. A hash that either lacks is not compared."""
    shared = (key for key in _DIFFERENCES if key in recorded and key in found)
    return next((_DIFFERENCES[key] for key in shared if recorded[key] != found[key]), None)


def check_same_model(made: object, recorded: Mapping[str, Any], model: object, found: Mapping[str, Any]) -> None:
    """Refuse to use the run or probe `made`, which has the environment `recorded`, with another model."""
    if difference := model_difference(recorded, found):
        raise UserError(f"{made} was made with {difference} than {model}")
