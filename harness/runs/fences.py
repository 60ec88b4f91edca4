"""Where an agent without tools writes the command in the text of a reply."""

import re
from collections.abc import Iterator

ONLY_BLOCK = {
    "```mswea_bash_command": "\n```",
    "<mswea_bash_command>": "</mswea_bash_command>",
    "```bash": "\n```",
}
"""How mini-swe-agent opens and closes a command. It runs a reply that has exactly one. A prompt that names one of the
first two may also show the third as an example."""
LAST_BLOCK = {"<command>": "</command>", "```": "\n```"}
"""The same for SWE-agent, which runs the last. Its code blocks may name any language, and may nest."""
FENCES = ONLY_BLOCK | LAST_BLOCK

_FENCE_LINE = re.compile(r"^```(\S*+)[^\S\n]*+$", re.MULTILINE)


def command_at(text: str, start: int, fence: str) -> int | None:
    """Where the fence is that opens the command which was run, in the text from `start` on."""
    blocks = list(_outer_blocks(text, start) if fence == "```" else _blocks(text, start, fence))
    return blocks[-1] if len(blocks) == 1 or (blocks and fence in LAST_BLOCK) else None


def _blocks(text: str, at: int, fence: str) -> Iterator[int]:
    opening = re.compile(re.escape(fence) + r"[^\S\n]*+\n" * fence.startswith("`"))
    while (found := opening.search(text, at)) and (close := text.find(FENCES[fence], found.end())) >= 0:
        yield found.start()
        at = close + len(FENCES[fence])


def _outer_blocks(text: str, at: int) -> Iterator[int]:
    """A bare fence closes a block if one is open. Any other fence opens one."""
    opened, depth = 0, 0
    for line in _FENCE_LINE.finditer(text[at:]):
        if not depth:
            opened = at + line.start()
        depth += 1 if line[1] or not depth else -1
        if not depth:
            yield opened
