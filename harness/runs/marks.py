"""The marks that a stored trace should have, from its tokens alone."""

from collections.abc import Collection

from agents.codec import ChatCodec
from agents.positions import marks_of
from agents.trace import Mark, Position, StopReason
from harness.runs.arm import with_fork
from harness.runs.fences import fence_marks
from harness.runs.stored import StoredTrace


def expected_marks(stored: StoredTrace, codec: ChatCodec, positions: Collection[Position]) -> tuple[Mark, ...]:
    trace, replayed = stored.trace, stored.replay
    if trace.stop_reason is not StopReason.PROMPT_ONLY:
        marks = marks_of(codec, trace.token_ids, trace.turns, positions)
    elif replayed:
        marks = ()
    else:
        marks = (Mark(position=Position.LAST_PROMPT, turn=0, token_index=len(trace.token_ids) - 1),)
    if stored.imported and stored.imported.fence and Position.PRE_TOOL in positions:
        fenced = fence_marks(codec, trace, stored.imported.fence)
        marks = tuple(sorted((*marks, *fenced), key=lambda mark: (mark.turn, mark.token_index)))
    if replayed is None:
        return marks
    marks = with_fork(marks, replayed.fork, replayed.depth)
    # An arm holds nothing from before its fork, nor the vectors that steering made overflow.
    overflowed = set(marks) - set(trace.marks) if replayed.degenerate == "non_finite" else set()
    return tuple(mark for mark in marks if mark.token_index >= replayed.fork.token_index and mark not in overflowed)


def marked(stored: StoredTrace, codec: ChatCodec, positions: Collection[Position]) -> StoredTrace:
    marks = expected_marks(stored, codec, positions)
    return stored.model_copy(update={"trace": stored.trace.model_copy(update={"marks": marks})})
