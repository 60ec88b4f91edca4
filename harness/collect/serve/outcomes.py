"""A scaffold's own outcomes, from its logs, as labels of the traces that it was served."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from logging import getLogger
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from agents.conversation import reply_places
from agents.errors import UserError
from harness.collect.imports.inspect_logs import is_log
from harness.collect.imports.walk import Walk
from harness.collect.serve.histories import Chat, reply_parts
from harness.common.arguments import Progress, silent
from harness.common.records import digest
from harness.runs.labelling import add_labels, given_labeller
from harness.runs.manifest import Kind
from harness.runs.open_traces import all_stored, served_of
from harness.runs.store import Run
from harness.runs.summary import Summary, summarize

_OUR_ID = re.compile(r"(?:call_|chatcmpl-)[0-9a-f]{24}")


@dataclass(frozen=True)
class Logged:
    """One episode in a scaffold's log."""

    source: str
    chat: Chat
    ids: frozenset[str]
    """Those of our responses and calls that it holds."""
    labels: dict[str, Any]


def is_scaffold_log(path: Path) -> bool:
    """As against a file of ids and labels, which can be JSON too."""
    if path.is_dir() or path.name.endswith((".eval", ".traj", ".traj.json")):
        return True
    with suppress(OSError, ValueError):
        return path.suffix == ".json" and is_log(json.loads(path.read_bytes()))
    return False


def label_from_logs(path: str | Path, logs: str | Path, progress: Progress = silent) -> Summary:
    """Label a served run from a file or folder of Inspect's logs, mini-swe-agent's trajectories or Harbor's trials."""
    with all_stored(path) as run:
        if run.manifest.kind is not Kind.SERVED:
            raise UserError(f"only a served run takes labels from logs, and {path} holds {run.manifest.kind}")
        matcher, given, unmatched = _Matcher(run), dict[str, dict[str, Any]](), []
        for episode in _episodes(Path(logs)):
            if not (ids := matcher.claim(episode)):
                unmatched.append(episode.source)
            given |= dict.fromkeys(ids, episode.labels)
        if not any(given.values()):
            found = f"none of its {len(unmatched)} episodes is in {path}" if unmatched and not given else "it has none"
            raise UserError(f"no outcome can be taken from {logs}: {found}")
        if unmatched:
            getLogger(__name__).warning("%d episodes are not in %s, such as %s", len(unmatched), path, unmatched[0])
        add_labels(run, given_labeller(run, given, Path(logs)), progress)
    return summarize(path)


class _Matcher:
    """By the ids that the server gave. Where a log keeps none, by the text of the opening and of the replies."""

    def __init__(self, run: Run) -> None:
        self._by_id, self._by_opening = defaultdict(list), defaultdict(list)
        self._about: dict[str, tuple[object, float, list[str], bool]] = {}
        self._claimed: set[str] = set()
        for stored in run.traces():
            served = served_of(stored)
            for name in (name for exchange in served.exchanges for name in (exchange.id, *exchange.call_ids)):
                self._by_id[name].append(stored.id)
            self._by_opening[_opening_hash(stored.trace.messages)].append(stored.id)
            texts = [exchange.content_hash for exchange in served.exchanges]
            self._about[stored.id] = stored.family, served.time, texts, stored.ended

    def claim(self, episode: Logged) -> list[str]:
        """Of a trace's retries and branches, the outcome belongs to the one that the episode followed furthest."""
        votes = Counter(id for name in episode.ids for id in self._by_id.get(name, ()))
        best = {}
        for id in sorted(votes, key=lambda id: (votes[id], self._about[id][1])):
            best[self._about[id][0]] = id
        found = list(best.values()) if episode.ids else self._by_text(episode.chat)
        self._claimed.update(found)
        # A trace that the guard stopped has no outcome, whatever the scaffold made of the refusal.
        return [id for id in found if self._about[id][3]]

    def _by_text(self, chat: Chat) -> list[str]:
        places = reply_places(chat)
        texts = [digest(reply_parts(chat[place])[1]) for place in places]
        for number, place in enumerate(places):
            for id in self._by_opening.get(_opening_hash(chat[:place]), ()):
                if id not in self._claimed and self._about[id][2] == texts[number:]:
                    return [id]
        return []


def _opening_hash(chat: Chat) -> str:
    return digest([str(message["content"]).strip() for message in chat if message["role"] != "assistant"])


def _episodes(logs: Path) -> Iterator[Logged]:
    walk = Walk()
    for one, row in walk.through(logs):
        text = json.dumps(to_jsonable_python(row, fallback=str))
        yield Logged(one.source, one.messages, frozenset(_OUR_ID.findall(text)), one.labels)
    for source, reason in list(walk.unusable.items())[:1]:
        getLogger(__name__).warning("%d episodes cannot be read, such as %s: %s", len(walk.unusable), source, reason)
