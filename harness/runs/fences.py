"""`pre_tool` for agents that write a command in a fenced block of their text."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from agents.codec import ChatCodec
from agents.syntax import outline_reply
from agents.trace import Mark, Position, Trace

FENCES = {"```mswea_bash_command": "\n```", "<mswea_bash_command>": "</mswea_bash_command>", "```bash": "\n```"}
"""Openings and their closings. A prompt that names one of the first two may also show the third as an example."""


def fence_marks(codec: ChatCodec, trace: Trace, fence: str) -> Iterator[Mark]:
    """The token before the fence of each reply that has exactly one block after its reasoning: no other is run."""
    for number, turn in enumerate(trace.turns):
        reply = trace.token_ids[turn.start : turn.end]
        text = codec.reply_text(reply)
        body = outline_reply(text, in_thinking=codec.opens_thinking, truncated=False).body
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
