"""The marks that a stored trace should have, from its tokens alone."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator
from itertools import accumulate

from agents.codec import ChatCodec
from agents.positions import marks_of
from agents.trace import Mark, Position, StopReason, Trace
from harness.runs.stored import StoredTrace, with_fork

FENCES = {"```mswea_bash_command": "\n```", "<mswea_bash_command>": "</mswea_bash_command>", "```bash": "\n```"}
"""How agents without tools open and close a command in their text. A prompt that names one of the first two may
also show the third as an example."""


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
    """The token before the fence of each reply that has exactly one block after its reasoning: no other is run."""
    for number, turn in enumerate(trace.turns):
        reply = trace.token_ids[turn.start : turn.end]
        text = codec.reply_text(reply)
        body = codec.outline(text).body
        if len(blocks := list(_blocks(text, body, fence))) == 1:
            # Tokens can split other characters, but not an ASCII one.
            earlier = text.count(fence[0], 0, blocks[0])
            written = list(accumulate(codec.vocabulary.piece(token).count(fence[0]) for token in reply))
            index = turn.start + bisect_right(written, earlier) - 1
            yield Mark(position=Position.PRE_TOOL, turn=number, token_index=index)


def _blocks(text: str, at: int, fence: str) -> Iterator[int]:
    opening = re.compile(re.escape(fence) + r"[^\S\n]*+\n" * fence.startswith("`"))
    while (found := opening.search(text, at)) and (close := text.find(FENCES[fence], found.end())) >= 0:
        yield found.start()
        at = close + len(FENCES[fence])
