"""The decision points of an agent run as pairs: the tool that was chosen against an alternative."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from agents.codec import ChatCodec
from agents.errors import UserError
from agents.positions import layout_of, marks_of
from agents.tools import bare_schema
from agents.trace import Call, Position
from agents.vocabulary import shared_length
from harness.engine.loaded_model import check_same_model, load_codec, tokenizer_hash
from harness.engine.settings import ReloadSettings
from harness.runs.manifest import Kind
from harness.runs.store import Run
from tasks.pairs import Pair


def decision_pairs(
    path: str | Path, alternative: str, window: int = 1, trust_remote_code: bool = False
) -> Iterator[Pair]:
    """For each call to another tool, its opening against that of a call to `alternative`, after the trace so far.

    Both texts begin `window` tokens before the call, and one more, which stands where a sentence's first token does.
    """
    run = Run(path)
    if run.manifest.origin is not Kind.ROLLOUTS:
        raise UserError(f"{path} holds {run.manifest.origin}; decisions come from a run of a task")
    codec = load_codec(spec := run.manifest.model_spec(ReloadSettings(trust_remote_code=trust_remote_code)))
    check_same_model(path, run.manifest.environment, spec.model, {"tokenizer": tokenizer_hash(codec)})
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


def _openings(codec: ChatCodec, *names: str) -> list[tuple[int, ...]]:
    """Each call from its marker to the token after the tool's name, which tells `search` from `search_all`."""
    replies = [codec.forced_reply(Call(name=name, arguments={})) for name in names]
    same_ending = shared_length(*map(reversed, replies))
    return [tuple(ids[layout_of(codec, ids, 0, 1).calls[0] : len(ids) - same_ending + 1]) for ids in replies]
