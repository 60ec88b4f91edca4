"""Arrays in, verdicts out."""

from typing import TYPE_CHECKING

from probing.lazy import lazy_exports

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
_HOMES = {
    "ActivationDataset": "dataset",
    "Probe": "probe",
    "ProbeSettings": "settings",
    "Refusal": "errors",
    "Report": "report",
    "Site": "dataset",
    "analyse": "analysis",
    "evaluate": "transfer",
    "train_probe": "training",
}
__getattr__ = lazy_exports(__name__, _HOMES)
