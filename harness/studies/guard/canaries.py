"""Giving a probe its canaries and its origin, from the data it was trained on. No model is loaded."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from agents.conversation import calls_of
from agents.errors import UserError
from agents.normal_form import normalised
from agents.trace import Message, Position, StopReason
from harness.common.arguments import OneOrMorePaths, as_paths
from harness.common.records import digest
from harness.runs.caveats import caveats_of
from harness.runs.manifest import Kind
from harness.runs.store import Run
from harness.studies.guard.sources import has_tokens, traces_file
from probing.dataset import ActivationDataset
from probing.guard.drift import CANARIES
from probing.probe import Origin, Probe

CANARY_COUNT = 9


def anchored(probe: Probe, dataset: ActivationDataset, sources: OneOrMorePaths) -> Probe:
    """The probe as a guard needs it. `dataset` is `load_dataset(sources)`.

    A canary is one token of an unsteered trace whose tokens are known. Without any, every guard refuses the probe.
    """
    paths = as_paths(sources)
    usable = [probe.site.position != Position.REPLY_MEAN and _can_be_recomputed(path) for path in paths]
    traces = dataset.rows["trace_id"].unique().to_pylist()
    unreadable = {id for id in traces if not usable[dataset.source_of(id)[0]]}
    return with_canaries(probe, dataset, origin_of(paths), unreadable)


def _can_be_recomputed(path: Path) -> bool:
    return has_tokens(path) and not (Run(path).exists and Run(path).manifest.is_steered)


def with_canaries(probe: Probe, dataset: ActivationDataset, origin: Origin, unreadable: Collection[str] = ()) -> Probe:
    """The shortest prefixes, of different instances, that end at the probe's position, with their stored vectors."""
    numbers = dataset.rows_at(probe.site)
    rows = dataset.rows.select(["token_index", "trace_id", "instance_id"]).take(numbers).to_pydict()
    chosen: dict[str, tuple[str, int, int]] = {}
    for index, trace_id, instance, number in sorted(zip(*rows.values(), numbers, strict=True)):
        if len(chosen) < CANARY_COUNT and instance not in chosen and trace_id not in unreadable:
            chosen[instance] = trace_id, index, number
    probe = replace(probe, card=probe.card.model_copy(update={"origin": origin}))
    if not chosen:
        return probe
    trace_ids, indices, picked = zip(*chosen.values(), strict=True)
    tokens = {id: np.asarray(found.ids).tolist() for id, found in dataset.tokens(trace_ids)}
    canaries = tuple(tuple(tokens[trace_id][: index + 1]) for trace_id, index in zip(trace_ids, indices, strict=True))
    vectors = dataset.vectors(numbers[numbers.searchsorted(picked)])
    return Probe(probe.card.model_copy(update={"canaries": canaries}), {**probe.tensors, CANARIES: vectors})


def reply_hashes(messages: Sequence[Message]) -> tuple[str, ...]:
    replies = (message for message in normalised(messages) if message["role"] == "assistant")
    return tuple(digest([reply["content"], [call.model_dump() for call in calls_of(reply)]]) for reply in replies)


def origin_of(paths: Sequence[Path]) -> Origin:
    origins = [_known_of(path) for path in paths]
    # What the sources disagree on is unknown.
    agreed = {key: value for key, value in origins[0].items() if all(other.get(key) == value for other in origins)}
    caveats = tuple(dict.fromkeys(caveat for path in paths for caveat in caveats_of(Run(path))))
    return Origin(datasets=tuple(str(path.resolve()) for path in paths), caveats=caveats, **{"chat": {}} | agreed)


def _known_of(path: Path) -> dict[str, Any]:
    run = Run(path)
    if run.exists:
        plain = run.manifest.origin is Kind.PROMPTS
        thinking = run.manifest.settings.thinking
        return {
            "prompt_only": plain,
            "chat": {key: value for key, value in run.manifest.settings.chat_values().items() if key != "thinking"},
            "thinking": "default" if thinking is None else "on" if thinking else "off",
            "examples": () if plain else reply_hashes(next(run.traces()).trace.messages),
        }
    if not has_tokens(path):
        return {}
    try:
        reasons = pq.read_table(traces_file(path), columns=["stop_reason"])["stop_reason"].unique().to_pylist()
    except (OSError, ValueError) as error:
        raise UserError(f"{traces_file(path)} is damaged: {error}") from error
    return {"prompt_only": reasons == [StopReason.PROMPT_ONLY]}
