"""`rollprobe label`: labels from a user's function or file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from agents.errors import UserError
from harness.common.arguments import Progress, silent
from harness.common.plugins import import_object
from harness.runs.label_files import LabelFile, Named
from harness.runs.labels import LabelShapes, checked_labels, trace_labels
from harness.runs.open_traces import all_stored, followed_ids
from harness.runs.store import Run
from harness.runs.stored import LabelSet, StoredTrace
from harness.runs.summary import Summary, summarize

Labeller = Callable[[StoredTrace], Any]


def label_run(path: str | Path, function: str | Path | Labeller | None = None, progress: Progress = silent) -> Summary:
    """Recompute the labels that follow from each trace, and add those of `function`, without the model.

    `function`, or `"module:function"`, takes a `StoredTrace`. It returns a bool, a number, None, or a list with one
    of those for each call, and the label takes the function's name; or it returns a dict of such labels. In its place
    may stand a file whose rows have an `id` or an `instance_id`, and labels. If any trace fails, nothing is changed.
    """
    is_name = isinstance(function, str) and ":" in function and not Path(function).is_file()
    labeller = import_object(str(function)) if is_name else function
    if is_name and not callable(labeller):
        raise UserError(f"{function} is not a function")
    if isinstance(labeller, str | Path) and not Path(labeller).is_file():
        raise UserError(f"expected a file of labels, or a function as module:name; there is no file {labeller}")
    with all_stored(path) as run:
        unread: tuple[str, ...] = ()
        if isinstance(labeller, str | Path):
            file = LabelFile(Path(labeller))
            labeller, unread = _file_labeller(run, file), file.unread_columns
        add_labels(run, labeller, progress)
    return summarize(path).model_copy(update={"unread_columns": unread})


def add_labels(run: Run, labeller: Labeller | None, progress: Progress) -> None:
    """To every trace of a locked run, or to none."""
    ids, computed, added = run.ids(), {}, {}
    for stored in map(run.trace, ids):
        own = trace_labels(stored.trace, run.manifest.can_think, bool(stored.served))
        computed[stored.id] = run.labels(stored.id).model_copy(update={"trace": own})
        added[stored.id] = _apply(labeller, stored) if labeller else {}
        progress(len(added), len(ids))
    names = {name for labels in added.values() for name in labels}
    others = {name for own in computed.values() for name in (*own.trace, *own.task, *own.replay, *own.judgements)}
    if taken := names & others:
        raise UserError(f"the run already has the label {min(taken)}; choose another name")
    LabelShapes(added.values())
    for id, labels in computed.items():
        kept = {name: value for name, value in labels.user.items() if name not in names}
        run.write_labels(id, labels.model_copy(update={"user": kept | added[id]}))


def given_labeller(run: Run, given: Mapping[str, Mapping[str, Any]], source: Path) -> Labeller:
    """From labels by trace id. Any other trace keeps what it had, so that labels can come in several files."""
    names = {name for labels in given.values() for name in labels}

    def labeller(stored: StoredTrace) -> Mapping[str, Any]:
        if stored.id in given:
            return given[stored.id]
        return {name: value for name, value in run.labels(stored.id).user.items() if name in names}

    labeller.__name__ = str(source)
    return labeller


def _file_labeller(run: Run, file: LabelFile) -> Labeller:
    named = []
    for stored in run.traces():
        ids = [stored.imported.id] if stored.imported else []
        named.append(Named(stored.id, ids, stored.instance_id, stored.attempt))
    if not named:
        raise UserError(f"{run.path} holds no traces")
    # An attempt's outcome is not that of a branch which its client gave up.
    kept = set(followed_ids(run))
    matches = list(file.matches(named))
    if not file.names:
        found = f"; it has only {', '.join(file.unread_columns)}" * bool(file.unread_columns)
        raise UserError(f"{file.path} has no labels: it needs a column of true/false, yes/no or numbers{found}")
    given: dict[str, dict[str, Any]] = {}
    for place, row, labels in matches:
        if (id := named[place].source) in kept or id == row.id:
            given.setdefault(id, dict.fromkeys(file.names)).update(labels)
    return given_labeller(run, given, file.path)


def _apply(function: Labeller, stored: StoredTrace) -> LabelSet:
    name = getattr(function, "__name__", repr(function))
    try:
        result = function(stored)
        return checked_labels(result if isinstance(result, Mapping) else {name: result}, stored.trace)
    except (Exception, SystemExit) as error:
        raise UserError(f"{name} failed on {stored.id}, so no label was changed: {error!r}") from error
