"""`rollprobe import`: traces made elsewhere, forced through the model and stored as a run."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from agents.conversation import Transcriber
from agents.errors import UserError, located
from harness.collect.imports.sources import Sources, listed, read_conversations
from harness.collect.imports.transcribe import transcribed
from harness.collect.prompts import check_fits
from harness.common.arguments import OneOrMorePaths, Progress, as_paths, silent
from harness.common.records import digest
from harness.engine.settings import ModelSpec
from harness.pipeline.forcing import Forcing
from harness.pipeline.producer import Producer, fill_run
from harness.pipeline.work import Produced, WorkerPool
from harness.runs.labels import LabelShapes, checked_labels
from harness.runs.manifest import LeftOut, Manifest, RunRequest
from harness.runs.plan import PlannedTrace
from harness.runs.resuming import resumed
from harness.runs.settings import ImportSettings
from harness.runs.store import Run
from harness.runs.stored import LabelSet, StoredTrace
from harness.runs.summary import Summary, summarize


def import_traces(
    sources: OneOrMorePaths, out: str | Path, settings: ImportSettings, progress: Progress = silent
) -> Summary:
    """Capture the traces of some files or folders into the run `out`, or finish what an earlier call left.

    Traces that the run already holds take their labels again, without the model.
    """
    paths, settings = as_paths(sources), resumed(settings, out)
    if inside := [path for path in paths if Path(out).resolve().is_relative_to(path.resolve())]:
        raise UserError(f"{out} is inside {inside[0]}, which is being imported; choose another --out")
    found = read_conversations(paths, settings)
    if not settings.skip_unusable:
        _refuse(found.unusable, len(found.conversations))
    with Run.writing(out, create=True) as run:
        fill_run(run, Importer(found, settings, run), progress)
    return summarize(out).model_copy(update={"unread_columns": found.unread_columns})


def _refuse(unusable: Mapping[str, str], others: int) -> None:
    if unusable:
        advice = "\nNothing is cut short. --skip-unusable imports the others." if others else ""
        total = len(unusable) + others
        raise UserError(f"{len(unusable)} of {total} traces cannot be imported:{listed(unusable)}{advice}")


class Importer(Producer[StoredTrace]):
    """What the model refused in an earlier call stays out, unless it has changed."""

    settings: ImportSettings

    def __init__(self, found: Sources, settings: ImportSettings, run: Run) -> None:
        self._found, self._unreadable, self._run = found.conversations, found.unusable, run
        plan = {
            id: PlannedTrace(one.instance_id, digest([one.messages, one.tools, one.examples, one.fence, one.group]))
            for id, one in self._found.items()
        }
        request = RunRequest.of(settings, plan).model_copy(update={"unread": found.unread})
        super().__init__(request, Forcing(spec=ModelSpec.of(settings)), settings)
        earlier = run.manifest.left_out if settings.skip_unusable and run.has_traces else {}
        self._leave_out({id: left for id, left in earlier.items() if self.request.plan.get(id) == left.hash})
        unread = found.unusable.items()
        self._leave_out({digest(source): LeftOut(hash="", reason=f"{source}: {why}") for source, why in unread})

    def admit(self, ids: Sequence[str], workers: WorkerPool[StoredTrace, Produced]) -> Manifest:
        self._transcriber, unusable, left_out, shapes = Transcriber(workers.codec), {}, {}, LabelShapes()
        # The tokens are not kept, so memory stays flat.
        for id in ids:
            one, hashed = self._found[id], self.request.plan[id]
            try:
                trace = check_fits(self.order(id).trace, workers.info.max_context)
                hashed = ""  # labels are no part of it, and a trace whose labels are put right is tried again
                labels = checked_labels(one.labels, trace)
            except ValueError as error:  # ours, or that of a record which the trace does not fit
                unusable[one.source] = str(error)
                left_out[id] = LeftOut(hash=hashed, reason=f"{one.source}: {error}")
            else:
                shapes.add(labels)
        self._leave_out(left_out)
        if not (self.settings.skip_unusable and self.request.plan):
            _refuse(unusable | self._unreadable, len(self.request.plan))
        self._run.check_resumable(manifest := super().admit(ids, workers))
        self._check_read_alike(set(ids))
        return manifest

    def _check_read_alike(self, to_make: Collection[str]) -> None:
        """The same messages can give other calls than they did in an earlier version, and one run has one reading."""
        for id in self._run.ids() if self._run.exists else ():
            if id not in to_make and id in self.request.plan:
                was, now = self._run.trace(id).trace, self.order(id).trace
                if was.token_ids != now.token_ids or set(was.marks) != set(now.marks):
                    raise UserError(
                        f"{self._run.path} cannot take more traces, because this version reads "
                        f"{self._found[id].source} differently from the one that stored it. Choose another --out."
                    )

    def order(self, id: str) -> StoredTrace:
        return transcribed(self._transcriber, id, self._found[id], self.settings.positions)

    def given_labels(self, stored: StoredTrace) -> LabelSet:
        one = self._found[stored.id]
        with located(one.source):
            return checked_labels(one.labels, stored.trace)

    def _leave_out(self, traces: Mapping[str, LeftOut]) -> None:
        plan = {id: hashed for id, hashed in self.request.plan.items() if id not in traces}
        self.request = self.request.model_copy(update={"plan": plan, "left_out": {**self.request.left_out, **traces}})
