"""The decision points of an agent run as pairs: the tool that was chosen against an alternative."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from agents.codec import ChatCodec
from agents.errors import UserError
from agents.positions import layout_of, marks_of
from agents.tools import bare_schema
from agents.trace import Call, Position
from harness.model import load_codec, tokenizer_hash
from harness.records import validated
from harness.settings import RunSettings
from harness.store import Run
from tasks.pairs import Pair


def decision_pairs(path: str | Path, alternative: str, window: int = 1) -> Iterator[Pair]:
    """For each call to another tool, its opening against that of a call to `alternative`, after the trace so far.

    Both texts begin `window` tokens before the call, and one more, which stands where a sentence's first token does.
    """
    run = Run(path)
    if run.manifest.task is None:
        raise UserError(f"{path} holds plain prompts or imported traces; decisions come from a run of a task")
    codec = load_codec(validated(RunSettings, run.manifest.settings, f"the settings of {path}"))
    check_tokenizer(path, codec)
    openings = cache(lambda chosen: _openings(codec, chosen, alternative))
    for stored in run.traces():
        tools, trace = [bare_schema(tool)["name"] for tool in stored.tools], stored.trace
        if alternative not in tools:
            raise UserError(f"trace {stored.id} has no tool {alternative!r}; its tools are {', '.join(tools)}")
        for mark in marks_of(codec, trace.token_ids, trace.turns, [Position.PRE_TOOL]):
            if (chosen := trace.turns[mark.turn].actions[mark.action or 0].call.name) != alternative:
                start, (good, bad) = max(mark.token_index - window, 0), openings(chosen)
                lead = trace.token_ids[start : mark.token_index + 1]
                yield Pair(lead + good, lead + bad, stored.instance_id, trace.token_ids[:start])


def check_tokenizer(path: str | Path, codec: ChatCodec) -> None:
    if Run(path).manifest.environment["tokenizer"] != tokenizer_hash(codec):
        raise UserError(f"{path} was recorded with another tokenizer or chat template, so its tokens mean nothing here")


def _openings(codec: ChatCodec, *names: str) -> list[tuple[int, ...]]:
    """Each call from its marker to the token after the tool's name, which tells `search` from `search_all`."""
    replies = [codec.forced_reply(Call(name=name, arguments={})) for name in names]
    same_ending = next(
        count for count, ids in enumerate(zip(*map(reversed, replies), strict=False)) if len(set(ids)) > 1
    )
    return [tuple(ids[layout_of(codec, ids, 0, 1).calls[0] : len(ids) - same_ending + 1]) for ids in replies]
