"""Arrays in, verdicts out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probing.analysis import analyse
    from probing.dataset import ActivationDataset, Site
    from probing.errors import Refusal
    from probing.probe import Probe
    from probing.report import Report
    from probing.settings import ProbeSettings
    from probing.training import train_probe
    from probing.transfer import evaluate

__all__ = [
    "ActivationDataset",
    "Probe",
    "ProbeSettings",
    "Refusal",
    "Report",
    "Site",
    "analyse",
    "evaluate",
    "train_probe",
]
_LIGHTEST_FIRST = ("errors", "settings", "report", "dataset", "probe", "transfer", "training", "analysis")


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` can read the settings without loading numpy, pyarrow and scikit-learn.
    if name not in __all__:
        raise AttributeError(f"module 'probing' has no attribute {name!r}")
    modules = (import_module(f"probing.{module}") for module in _LIGHTEST_FIRST)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
