"""The page of `explain`: text coloured by each token's projection on a direction."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from agents.errors import UserError
from harness.common.records import read_record
from harness.report.caveats import run_warnings
from harness.report.contents import Contents
from harness.report.section import Link, Section, Table, address, holding
from harness.report.tokens import TokenDecoder, question
from harness.runs.store import Run
from harness.steering.explain.result import RESULT_FILE, TOKENS_FILE, Context, DirectionMeaning
from probing.report import counted

MOST_TRACES = 30
LAST_TOKENS = 1500
"""Of each trace, besides those around a listed context."""
AROUND_CONTEXT = 60
LISTED = 15
NAMED = 3

Columns = dict[str, np.ndarray]


def explain_section(name: str, folder: Path, contents: Contents) -> Section:
    found = read_record(DirectionMeaning, folder / RESULT_FILE, "the result of explain")
    ends = {"Highest": found.highest[:LISTED], "Lowest": found.lowest[:LISTED]}
    listed = [*chain(*ends.values())]
    scores = _read_scores(folder / TOKENS_FILE, [context.trace_id for context in listed])
    run = next((run for run in (*contents.runs.values(), Run(found.run)) if _holds(run, scores)), None)
    decoder = run and TokenDecoder.of(run.manifest, run.trace(next(iter(scores))).trace)
    texts = [_text(id, own, listed, run, decoder, contents) for id, own in scores.items()] if run and decoder else []

    def row(context: Context) -> tuple[object, ...]:
        place = address("explain", name=name, trace=context.trace_id, token=context.token_index)
        text = f"{context.before}«{context.token}»{context.after}".replace("\n", "↵")
        where = "reply" if context.in_reply else "prompt"
        return f"{context.projection:+.3g}", Link(text, place if texts else None), where

    lacking = f"{TOKENS_FILE} is missing" if not scores else "its tokenizer" if run else "the run"
    lacking += " is not at hand" * bool(scores)
    notes = {
        f"No text is coloured, because {lacking}.{' Add the run to the report.' * bool(scores and not run)}": not texts,
        f"{len(texts)} of {found.traces:,} traces are coloured. {TOKENS_FILE} has all.": 0 < len(texts) < found.traces,
    }
    lens = [
        (title, " ".join(repr(token.text) for token in tokens[:LISTED]))
        for title, tokens in (("promotes", found.promotes), ("suppresses", found.suppresses))
    ]
    source = Path(found.direction).resolve()
    return Section(
        kind="Explain",
        name=name,
        verdict="no verdict",
        tone="plain",
        headline=f"The direction is highest at {_named(found.highest)}, and lowest at {_named(found.lowest)}",
        reason=f"Each token of {counted(found.traces, 'trace')} was projected on the direction of "
        f"{contents.called(source)} at layer {found.layer}. That shows where it is active, not what it causes.",
        notes=[*(run_warnings(run) if run else ()), *holding(notes)],
        links=[contents.probe_link("The probe", source)],
        tiles={"tokens": f"{found.tokens:,}", "mean": f"{found.mean:+.3g}", "deviation": f"{found.deviation:.3g}"},
        coloured={"mean": found.mean, "deviation": found.deviation, "traces": texts} if texts else None,
        tables=[
            *(
                Table(title, ("projection", "«token» in context", "in"), [*map(row, end)])
                for title, end in ends.items()
            ),
            Table("Through the final norm and the head alone", ("the direction", "tokens"), lens),
        ],
    )


def _named(contexts: Sequence[Context]) -> str:
    tokens = dict.fromkeys(f"«{context.token.strip(' ') or ' '}»".replace("\n", "↵") for context in contexts)
    return " ".join(list(tokens)[:NAMED]) or "no token"


def _read_scores(file: Path, wanted: Sequence[str]) -> dict[str, Columns]:
    """By trace: those `wanted`, and then the first ones."""
    if not file.exists():
        return {}
    try:
        starts = pq.read_table(file, columns=["trace_id"], filters=pc.field("token_index") == 0)["trace_id"]
        ids = list(dict.fromkeys([*wanted, *starts.to_pylist()]))[:MOST_TRACES]
        table = pq.read_table(file, filters=pc.field("trace_id").isin(ids))
        parts = {id: table.filter(pc.field("trace_id") == id) for id in ids}
        names = ("token_id", "in_reply", "projection")
        return {id: {name: part[name].to_numpy() for name in names} for id, part in parts.items() if len(part)}
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{file} is damaged: {error}") from error


def _holds(run: Run, scores: dict[str, Columns]) -> bool:
    """Whether these are the run's traces. Runs share ids, so the tokens decide."""
    return bool(scores) and all(
        run.exists
        and run.file("traces", id).exists()
        and np.array_equal(run.trace(id).trace.token_ids, own["token_id"])
        for id, own in scores.items()
    )


def _text(
    id: str, own: Columns, listed: Sequence[Context], run: Run, decoder: TokenDecoder, contents: Contents
) -> dict[str, Any]:
    """A trace's last tokens and those around its listed contexts, in passages that are all prompt or all reply."""
    ids, in_reply = own["token_id"].tolist(), own["in_reply"]
    kept = np.arange(len(ids)) >= len(ids) - LAST_TOKENS
    for index in (context.token_index for context in listed if context.trace_id == id):
        kept[max(index - AROUND_CONTEXT, 0) : index + AROUND_CONTEXT] = True
    # A sequence's first token has a norm far above the rest, so its projection says nothing.
    values = [float(f"{v:.4g}") if n and np.isfinite(v) else None for n, v in enumerate(own["projection"].tolist())]
    starts = np.flatnonzero(np.diff(kept * (1 + in_reply), prepend=-1)).tolist()
    passages = [
        {"at": a, "reply": bool(in_reply[a]), "tokens": decoder.pieces(ids, a, b), "values": values[a:b]}
        for a, b in zip(starts, [*starts[1:], len(ids)], strict=True)
        if kept[a]
    ]
    asked, whole = question(run.trace(id).trace)[:100], contents.traces_link(id, run, id).address
    return {"id": id, "question": asked, "address": whole, "passages": passages}
