"""The marks that a stored trace should have, from its tokens alone."""

from bisect import bisect_right
from collections.abc import Collection, Iterator
from itertools import accumulate

from agents.codec import ChatCodec
from agents.positions import marks_of
from agents.trace import Mark, Position, StopReason, Trace
from harness.runs.fences import command_at
from harness.runs.stored import StoredTrace, with_fork


def expected_marks(stored: StoredTrace, codec: ChatCodec, positions: Collection[Position]) -> tuple[Mark, ...]:
    trace, replayed = stored.trace, stored.replay
    if trace.stop_reason is not StopReason.PROMPT_ONLY:
        marks = marks_of(codec, trace.token_ids, trace.turns, positions)
    elif replayed:
        marks = ()
    else:
        marks = (Mark(position=Position.LAST_PROMPT, turn=0, token_index=len(trace.token_ids) - 1),)
    if stored.imported and stored.imported.fence and Position.PRE_TOOL in positions:
        fenced = _fence_marks(codec, trace, stored.imported.fence)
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


def _fence_marks(codec: ChatCodec, trace: Trace, fence: str) -> Iterator[Mark]:
    """The token before the fence of each reply's command, which comes after its reasoning."""
    for number, turn in enumerate(trace.turns):
        reply = trace.token_ids[turn.start : turn.end]
        text = codec.reply_text(reply)
        if (start := command_at(text, codec.outline(text).body, fence)) is not None:
            # Tokens can split other characters, but not an ASCII one.
            earlier = text.count(fence[0], 0, start)
            written = list(accumulate(codec.vocabulary.piece(token).count(fence[0]) for token in reply))
            index = turn.start + bisect_right(written, earlier) - 1
            yield Mark(position=Position.PRE_TOOL, turn=number, token_index=index)
