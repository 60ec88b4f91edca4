"""Training a probe again on the same tokens, as this model computes them here. Nothing is rolled out."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from agents.errors import UserError
from harness.concurrency import Progress
from harness.datasets import load_dataset
from harness.guard.canaries import anchored, with_canaries
from harness.guard.sources import Source, StoredTokens, has_tokens
from harness.recapture import force_each
from harness.store import Activations, Run
from probing.analysis import analyse
from probing.dataset import ActivationDataset
from probing.probe import Probe
from probing.samples import LabelledRows
from probing.sweep import Sweep
from probing.training import train_probe

if TYPE_CHECKING:
    from harness.model import LoadedModel

Tokens = Callable[[Collection[str]], Iterable[tuple[str, Sequence[int]]]]
_REFITTED = " Refitted at a site and K that were chosen earlier, which these figures do not correct for."


def stored_rows(name: str, probe: Probe, sources: Sequence[Source]) -> ActivationDataset:
    """The labelled rows at the probe's position. Needs no model, so that bad data is refused before one loads."""
    paths = [Path(source) for source in sources]
    if not paths or not all(map(has_tokens, paths)):
        where = next((f"{path} has none" for path in paths if not has_tokens(path)), "it names no run")
        raise UserError(f"refitting {name} needs its traces' tokens, and {where}; give a run with --run {name}=RUN")
    if replays := [path for path in paths if Run(path).exists and Run(path).manifest.replay is not None]:
        raise UserError(f"{replays[0]} is a replay, and its tokens alone do not hold the steering; use another run")
    dataset = load_dataset(paths)
    site = next((site for site in dataset.sites if site.position == probe.site.position), None)
    if site is None:
        raise UserError(f"the probe {name} reads {probe.site.position}, which {paths[0]} did not capture")
    settings = probe.card.settings.model_copy(update={"layers": (site.layer,), "positions": (site.position,)})
    labelled = LabelledRows(dataset, settings)
    Sweep(labelled, settings)
    numbers = dataset.rows_at(site)
    return replace(dataset, rows=dataset.rows.take(numbers[labelled.values[numbers] >= 0]), read=_not_captured)


def _not_captured(numbers: np.ndarray) -> np.ndarray:
    raise RuntimeError("these rows are still to be captured")


def refit_on_runs(
    probe: Probe, stored: ActivationDataset, sources: Sequence[Source], model: "LoadedModel", progress: Progress
) -> Probe:
    """`stored` is `stored_rows` of the same sources."""
    ours = model.environment["tokenizer"]
    if stored.environment.get("tokenizer", ours) != ours:
        raise UserError(f"{sources[0]} was made with another tokenizer or chat template, so it cannot be recaptured")
    tokens = StoredTokens([Path(source) for source in sources])
    fitted, dataset = _refit(probe, stored.rows, tokens.read, model, progress)
    return anchored(fitted, dataset, sources)


def refit_on_tokens(
    probe: Probe, rows: pa.Table, tokens: Mapping[str, Sequence[int]], model: "LoadedModel", progress: Progress
) -> Probe:
    def read(trace_ids: Collection[str]) -> Iterable[tuple[str, Sequence[int]]]:
        return ((trace_id, tokens[trace_id]) for trace_id in trace_ids)

    fitted, dataset = _refit(probe, rows, read, model, progress)
    origin = probe.card.origin.model_copy(update={"datasets": ()})
    return with_canaries(replace(fitted, card=fitted.card.model_copy(update={"origin": origin})), dataset, read)


def _refit(
    probe: Probe, rows: pa.Table, read: Tokens, model: "LoadedModel", progress: Progress
) -> tuple[Probe, ActivationDataset]:
    card, site = probe.card, probe.site
    numbers = defaultdict(list)
    for number, trace_id in enumerate(rows["trace_id"].to_pylist()):
        numbers[trace_id].append(number)
    indices, vectors = rows["token_index"].to_numpy(), np.empty((len(rows), model.engine.width), np.float32)
    done = set()

    def keep(trace_id: str, found: Activations) -> None:
        own = numbers[trace_id]
        vectors[own] = found.layers[site.layer][np.searchsorted(found.token_indices, indices[own])]
        done.add(trace_id)
        progress(len(done), len(numbers))

    force_each(model.engine, ((id, tokens, indices[numbers[id]].tolist()) for id, tokens in read(numbers)), keep)
    columns = {name: rows[name] for name in rows.column_names} | {"layer": pa.repeat(site.layer, len(rows))}
    dataset = ActivationDataset.from_arrays(columns, vectors, model.environment)
    fixed = {"layers": (site.layer,), "positions": (site.position,), "k": (card.metrics.k,), "compare": "none"}
    report = analyse(dataset, card.settings.model_copy(update=fixed))
    update = {"reason": report.reason + _REFITTED}
    if report.verdict == "signal" != card.verdict:
        # One cell can pass alone that failed as the best of a sweep. That is no new evidence.
        update = {"verdict": card.verdict, "reason": card.reason.removesuffix(_REFITTED) + _REFITTED}
        report = report.model_copy(update={"best": report.best.model_copy(update={"verdict": card.verdict})})
    return train_probe(dataset, report.model_copy(update=update)), dataset
