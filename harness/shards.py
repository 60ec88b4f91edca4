"""Disjoint parts of a run for a job array, and `rollprobe merge`."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

from agents.errors import UserError
from harness.concurrency import Progress, silent
from harness.manifest import Manifest
from harness.resume import unfinished
from harness.store import Run
from harness.summary import Summary, summarize
from probing.changes import differences
from probing.files import atomic_file

T = TypeVar("T")
EXTENT = ("limit", "attempts", "alpha", "controls")
"""Settings that a resumed run may change, but that shards must share to cover one plan."""


def in_shard(plan: Mapping[str, T], shard: str | None) -> dict[str, T]:
    """Instances are dealt out in turn, each with all its traces, so a higher limit only adds to a shard."""
    if shard is None:
        return dict(plan)
    index, count = _numbers(shard)
    instances = _by_instance(plan)
    if index >= len(instances):
        raise UserError(f"the shard {shard} is empty: there are only {len(instances)} instances")
    return {id: plan[id] for ids in instances[index::count] for id in ids}


def merge_runs(shards: Sequence[str | Path], out: str | Path, progress: Progress = silent) -> Summary:
    """Copy all the shards of one command into the run `out`, which that command without `--shard` can resume."""
    paths = [Path(path).resolve() for path in (*shards, out)]
    if not shards or len(set(paths)) < len(paths):
        raise UserError("give each shard once, and another folder as --out")
    with ExitStack() as locks:
        runs = _in_order([locks.enter_context(Run.writing(path)) for path in shards])
        manifest = _merged(runs)
        merged = locks.enter_context(Run.writing(out, create=True))
        wanted = set(unfinished(merged, manifest))
        if merged.exists and merged.ids():
            _check_alike(merged, runs[0], extent=False)
        merged.write_manifest(manifest)
        copies = [(run, id) for run in runs for id in run.manifest.plan if id in wanted]
        for done, (run, id) in enumerate(copies, 1):
            _copy(run, merged, id)
            progress(done, len(copies))
    return summarize(out)


def _numbers(shard: str) -> tuple[int, int]:
    index, count = map(int, shard.split("/"))
    return index, count


def _by_instance(plan: Mapping[str, Any]) -> list[list[str]]:
    instances: dict[str, list[str]] = {}
    for id in plan:
        instances.setdefault(id.split("-")[1], []).append(id)  # the hash that `trace_id` puts there
    return list(instances.values())


def _own_settings(manifest: Manifest) -> dict[str, Any]:
    return manifest.replay or manifest.settings


def _in_order(runs: list[Run]) -> list[Run]:
    found: dict[tuple[int, int], Run] = {}
    for run in runs:
        if not (shard := _own_settings(run.manifest).get("shard")):
            raise UserError(f"{run.path} was not made with --shard; `probe` takes several runs without a merge")
        if (first := found.setdefault(_numbers(shard), run)) is not run:
            raise UserError(f"{first.path} and {run.path} are both the shard {shard}")
    count, *others = sorted({count for _, count in found})
    if others:
        raise UserError(f"some of these are shards of {count}, and some of {others[0]}")
    if len(found) < count:
        missing = next(index for index in range(count) if (index, count) not in found)
        raise UserError(f"{count - len(found)} of {count} shards are missing, such as {missing}/{count}")
    return [found[key] for key in sorted(found)]


def _check_alike(first: Run, other: Run, extent: bool = True) -> None:
    def shared(manifest: Manifest) -> dict[str, Any]:
        made_on = manifest.model_dump(include={"task", "layers", "width", "can_think", "environment"})
        return manifest.fixed() | {name: _own_settings(manifest).get(name) for name in EXTENT if extent} | made_on

    if changes := differences(shared(first.manifest), shared(other.manifest)):
        raise UserError(f"{other.path} does not belong with {first.path}:" + "".join(f"\n  {c}" for c in changes))


def _merged(runs: list[Run]) -> Manifest:
    for run in runs[1:]:
        _check_alike(runs[0], run)
    hashes = {id: hashed for run in runs for id, hashed in run.manifest.plan.items()}
    if len(hashes) < sum(len(run.manifest.plan) for run in runs):
        raise UserError("the shards overlap, so their data must have differed in its rows or their order")
    rounds = zip_longest(*(_by_instance(run.manifest.plan) for run in runs), fillvalue=[])
    plan = {id: hashes[id] for dealt in rounds for ids in dealt for id in ids}
    first = runs[0].manifest
    whole = {"replay" if first.replay else "settings": _own_settings(first) | {"shard": None}}
    return first.model_copy(update=whole | {"plan": plan})


def _copy(run: Run, merged: Run, id: str) -> None:
    if run.file("traces", id).exists() and not run.is_whole(id):
        raise UserError(f"{run.file('traces', id)}, its labels or its activations are damaged")
    merged.clear_failure(id)
    # The record goes last: a trace exists only once all of it does.
    for part in ("errors", "activations", "labels", "traces"):
        if run.file(part, id).exists():
            with run.file(part, id).open("rb") as source, atomic_file(merged.file(part, id)) as copy:
                shutil.copyfileobj(source, copy)
