"""Arrays in, verdicts out."""

from probing.dataset import ActivationDataset, Site
from probing.errors import Refusal

__all__ = ["ActivationDataset", "Refusal", "Site"]
