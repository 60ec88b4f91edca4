"""`rollprobe import`: traces made elsewhere, forced through the model and stored as a run."""

from collections.abc import Callable, Sequence
from pathlib import Path

from agents.conversation import Transcriber
from agents.errors import UserError
from agents.trace import Trace
from harness.capture import check_fits
from harness.concurrency import Progress, silent, write
from harness.imports.formats import Conversation
from harness.imports.settings import ImportSettings
from harness.imports.sources import read_conversations
from harness.imports.transcribe import transcribed
from harness.jobs import failing_one_trace, process
from harness.labels import checked_labels, trace_labels
from harness.manifest import LeftOut, Request, free_settings, recorded
from harness.recapture import force
from harness.records import digest
from harness.resume import Facts, begin, unfinished
from harness.settings import CaptureSettings
from harness.store import LabelSet, Run, StoredLabels
from harness.summary import Summary, summarize

UNUSABLE_SHOWN = 10


def import_traces(
    sources: str | Path | Sequence[str | Path], out: str | Path, settings: ImportSettings, progress: Progress = silent
) -> Summary:
    """Capture the traces of some files or folders into the run `out`, or finish what an earlier call left.

    Traces that the run already holds take their labels again, without the model.
    """
    paths = [Path(sources)] if isinstance(sources, str | Path) else list(map(Path, sources))
    if inside := [path for path in paths if Path(out).resolve().is_relative_to(path.resolve())]:
        raise UserError(f"{out} is inside {inside[0]}, which is being imported; choose another --out")
    found = read_conversations(paths, settings)
    hashes = {id: digest([c.messages, c.tools, c.examples, c.fence, c.group]) for id, c in found.items()}

    def request(left_out: dict[str, LeftOut]) -> Request:
        plan = {id: hashed for id, hashed in hashes.items() if id not in left_out}
        known = {"settings": recorded(settings), "free": free_settings(settings)}
        return Request.model_validate(known | {"task": None, "retokenised": True, "left_out": left_out, "plan": plan})

    with Run.writing(out, create=True) as run:
        earlier = run.manifest.left_out if run.exists and run.ids() and settings.skip_unusable else {}
        left_out = {id: left for id, left in earlier.items() if hashes.get(id) == left.hash}
        ids = unfinished(run, request(left_out))
        _relabel(run, {id: found[id] for id in found.keys() - {*ids, *left_out}})
        if ids:
            _capture(
                run, {id: found[id] for id in ids}, settings, hashes, lambda more: request(left_out | more), progress
            )
    return summarize(out)


def _capture(
    run: Run,
    todo: dict[str, Conversation],
    settings: ImportSettings,
    hashes: dict[str, str],
    request: Callable[[dict[str, LeftOut]], Request],
    progress: Progress,
) -> None:
    from harness.model import LoadedModel

    loading = CaptureSettings(**settings.model_dump(include=set(CaptureSettings.model_fields)))
    model = LoadedModel.load(loading, capture_only=True)
    transcriber, unusable = Transcriber(model.codec), {}
    # Every trace is checked before any is computed; its tokens are not kept.
    for id, one in todo.items():
        try:
            trace = check_fits(model, transcribed(transcriber, id, one, settings.positions).trace)
        except UserError as error:
            unusable[id] = LeftOut(hash=hashes[id], reason=f"{one.source}: {error}")
        else:
            _labels(one, trace)
    planned = request(unusable)
    if unusable and not (settings.skip_unusable and planned.plan):
        listed = "".join(f"\n  {left.reason}" for left in list(unusable.values())[:UNUSABLE_SHOWN])
        advice = "\nNothing is cut short. --skip-unusable imports the others." if planned.plan else ""
        raise UserError(f"{len(unusable)} of {len(hashes)} traces cannot be imported:{listed}{advice}")
    # A file without reasoning may have dropped it, so whether the model reasoned is unknown.
    begin(run, planned, Facts.of(model), can_think=False)

    async def work(id: str) -> None:
        stored = transcribed(transcriber, id, todo[id], settings.positions)
        trace = stored.trace
        with failing_one_trace("rollout"):
            activations = await force(model.engine, trace.token_ids, {mark.token_index for mark in trace.marks})
        labels = StoredLabels(trace=trace_labels(trace, can_think=False), task=_labels(todo[id], trace))
        await write(run.add, stored, activations, labels)

    process(run, [id for id in todo if id not in unusable], work, model.engine.max_sequences, progress)


def _labels(one: Conversation, trace: Trace) -> LabelSet:
    try:
        return checked_labels(one.labels, trace)
    except UserError as error:
        raise UserError(f"{one.source}: {error}") from error


def _relabel(run: Run, stored: dict[str, Conversation]) -> None:
    """Labels that are not given again are kept."""
    given = {id: _labels(one, run.trace(id).trace) for id, one in stored.items()}
    for id, labels in given.items():
        held = run.labels(id)
        if held.task | labels != held.task:
            run.write_labels(id, held.model_copy(update={"task": held.task | labels}))
