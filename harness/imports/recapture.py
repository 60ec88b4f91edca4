"""`rollprobe recapture`: more layers or positions for a stored run.

The larger files are built in a folder of their own and then moved in, and the manifest changes last. Each holds all
that the file it replaces did, so the run can be read at every moment.
"""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from agents.errors import UserError
from agents.trace import Position
from harness.concurrency import Progress, silent
from harness.imports.settings import RecaptureSettings
from harness.manifest import RECAPTURING, Manifest, stored_settings
from harness.marks import captured_positions, marked
from harness.recapture import force_each
from harness.store import Activations, Run, StoredLabels, StoredTrace
from harness.summary import Summary, summarize
from probing.changes import differences

if TYPE_CHECKING:
    from harness.model import LoadedModel


def recapture_run(path: str | Path, settings: RecaptureSettings, progress: Progress = silent) -> Summary:
    """Add layers or positions to every trace of a run. Stored vectors stay as they are; the same call resumes."""
    with Run.writing(path) as run:
        stage = Run(run.path / RECAPTURING)
        _finish_moves(run, stage)
        wanted = _widened(run, stage, settings)
        if wanted != run.manifest:
            if broken := [id for id in run.ids() if not run.is_whole(id)]:
                raise UserError(f"{len(broken)} traces are damaged, such as {broken[0]}; see `rollprobe audit`")
            model = _load(run, wanted, settings)
            if not stage.exists or stage.manifest != wanted:
                _clear(stage)
                stage.write_manifest(wanted)
            _build(run, stage, model, progress)
            for id in stage.ids():
                for part in ("activations", "traces"):
                    stage.file(part, id).replace(run.file(part, id))
            run.write_manifest(wanted)
        _clear(stage)
    return summarize(path)


def _finish_moves(run: Run, stage: Run) -> None:
    """A staged record is written after its activations, so one without them was interrupted between its two moves."""
    for id in stage.ids() if stage.exists else ():
        if not stage.file("activations", id).exists():
            stage.file("traces", id).replace(run.file("traces", id))


def _clear(stage: Run) -> None:
    # Records go first, so that an interruption here cannot look like one between two moves.
    for folder in (stage.path / "traces", stage.path):
        if folder.exists():
            shutil.rmtree(folder)


def _widened(run: Run, stage: Run, settings: RecaptureSettings) -> Manifest:
    """The manifest with what is asked for, and with what an interrupted call was adding."""
    manifest = run.manifest
    if manifest.replay is not None:
        raise UserError(
            f"{run.path} is a replay, whose vectors depend on its steering; recapture its parent and replay that again"
        )
    pending = stage.manifest if stage.exists else manifest
    held = captured_positions(manifest)
    layers = tuple(sorted({*manifest.layers, *pending.layers, *settings.layers}))
    added = [p for p in Position if p in (*captured_positions(pending), *settings.positions) and p not in held]
    if added and "positions" not in manifest.settings:
        raise UserError(f"{run.path} holds plain prompts, whose only position is last_prompt")
    changes: dict[str, list[int] | list[str]] = {}
    if layers != manifest.layers:
        changes["layers"] = list(layers)
    if added:
        changes["positions"] = [p.value for p in Position if p in (*held, *added)]
    return manifest.model_copy(update={"layers": layers, "settings": manifest.settings | changes})


def _load(run: Run, wanted: Manifest, settings: RecaptureSettings) -> "LoadedModel":
    from harness.model import LoadedModel

    layers = set(wanted.layers)
    if captured_positions(wanted) == captured_positions(run.manifest):
        layers -= set(run.manifest.layers)
    here = settings.model_dump(exclude={"positions", "model"}) | {"layers": tuple(layers)}
    model = LoadedModel.load(stored_settings(run.manifest, here, settings.model), capture_only=True)
    if changes := differences(run.manifest.environment, model.environment):
        raise UserError(f"all vectors of {run.path} must come from one model and environment: {'; '.join(changes)}")
    return model


def _build(run: Run, stage: Run, model: "LoadedModel", progress: Progress) -> None:
    ids, done, positions = run.ids(), set(stage.ids()), captured_positions(stage.manifest)

    def keep(stored: StoredTrace, fresh: Activations) -> None:
        stage.add(stored, _merged(run.activations(stored.id), fresh, stored.id), StoredLabels())
        done.add(stored.id)
        progress(len(done), len(ids))

    traces = (marked(run.trace(id), model.codec, positions) for id in ids if id not in done)
    force_each(model.engine, ((s, s.trace.token_ids, {m.token_index for m in s.trace.marks}) for s in traces), keep)


def _merged(held: Activations, fresh: Activations, id: str) -> Activations:
    if not np.isin(held.token_indices, fresh.token_indices).all():
        raise UserError(f"the captures of {id} do not match its tokens; see `rollprobe audit`")
    rows, layers = np.searchsorted(fresh.token_indices, held.token_indices), dict(fresh.layers)
    for layer, vectors in held.layers.items():
        layers.setdefault(layer, vectors.copy())[rows] = vectors
    return Activations(fresh.token_indices, layers)
