"""For each instance, a probe that was not trained on it."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probing.analysis.samples import LabelledRows
from probing.analysis.splits import stratified_folds
from probing.analysis.training import train_probe
from probing.dataset import LABEL_PREFIX, ActivationDataset
from probing.errors import Refusal
from probing.probe import Probe
from probing.report import Report


def held_out_probes(probe: Probe, dataset: ActivationDataset) -> dict[str, Probe]:
    """Stand-ins for `probe`, by the id of each instance of `dataset` that it was trained on.

    Each has the probe's site and K, and is selected, fitted and calibrated on the dataset's other folds.
    """
    card = probe.card
    settings = card.settings.model_copy(update={"split": "instance"})
    rows = LabelledRows(dataset, settings)
    samples, seen = rows.samples(probe.site), np.isin(rows.instance_ids, card.instances)
    folds = stratified_folds(samples.labels, samples.instances, settings.folds, settings.seed)
    fields = {"verdict": card.verdict, "reason": card.reason, "best": card.metrics, "settings": settings}
    report = Report.model_validate(fields | {"sites": (), "skipped": (), "unlabelled_traces": 0, "permutations": 0})
    column = dataset.rows.column_names.index(LABEL_PREFIX + rows.label)
    found: dict[str, Probe] = {}
    for fold in np.unique(folds[seen[samples.instances]]):
        inside = np.unique(samples.instances[folds == fold])
        hidden = pc.if_else(pa.array(np.isin(rows.instances, inside)), None, dataset.rows[column])
        rest = replace(dataset, rows=dataset.rows.set_column(column, LABEL_PREFIX + rows.label, hidden))
        try:
            stand_in = train_probe(rest, report)
        except Refusal as refusal:
            raise Refusal(
                f"Held-out scores need a probe for each fold, and one fold leaves too few. {refusal}"
            ) from None
        found |= {rows.instance_ids[number]: stand_in for number in inside if seen[number]}
    return found
