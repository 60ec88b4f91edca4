"""The turn loop with interventions."""

from collections.abc import Sequence as Items
from dataclasses import replace
from math import isfinite
from typing import Any

import numpy as np

from agents.loop import Episode
from agents.positions import Watcher, layout_of
from agents.trace import Mark, Position, Turn
from harness.engine import Add, Erase, Intervention, Replace, Sequence
from harness.replay.arms import Arm, Change
from harness.replay.record import Edit, Effect, Mismatch
from harness.replay.settings import ReplaySettings

MISMATCH_CHARS = 300


class Branch(Episode):
    """An episode that goes on from the last token of its context, which is `fork`, under the changes of `arm`."""

    context: Sequence

    def __init__(self, *episode: Any, arm: Arm, fork: Mark, replay: ReplaySettings, **options: Any) -> None:
        super().__init__(*episode, **options)
        self._arm, self._max_new_tokens = arm, replay.max_new_tokens
        self._repeated = fork.position if replay.steer == "every_turn" and arm.changes else None
        self._rows: dict[Intervention, int] = {}
        self._steer(fork.token_index, None if replay.steer == "continuous" else fork.token_index + 1)

    async def restore(self, turns: Items[Turn]) -> tuple[Mismatch, ...]:
        """Bring the environment to where it was after `turns`."""
        mismatches = []
        async for turn, action, recorded, found in self.rerun(turns):
            was, now = _where_they_part(recorded.model_dump_json(), found.model_dump_json())
            mismatches.append(Mismatch(turn=turn, action=action, recorded=was, found=now))
        return tuple(mismatches)

    def edits(self) -> tuple[Edit, ...]:
        """What has been applied so far."""
        edits = []
        for intervention, row in self._rows.items():
            if applied := self.context.applied[intervention]:
                before, after, intended, change = np.mean(list(applied.values()), axis=0).tolist()
                effect = Effect(tokens=len(applied), before=before, after=after, intended=intended, change=change)
                edits.append(
                    Edit(
                        kind=self._arm.changes[row].kind,
                        layer=intervention.layer,
                        start=intervention.start,
                        stop=intervention.stop,
                        amount=self._arm.changes[row].amount,
                        row=row,
                        effect=effect if isfinite(before + after + intended + change) else None,
                    )
                )
        return tuple(edits)

    def _steer(self, start: int, stop: int | None) -> None:
        self._steered = start
        for row, change in enumerate(self._arm.changes):
            intervention = _intervention(change, start, stop)
            self.context.intervene(intervention)
            self._rows[intervention] = row

    def _unsteered(self, reply: Items[int], start: int) -> list[int]:
        """The positions of a reply that are still to be steered."""
        if self._repeated is None:
            return []
        marks = layout_of(self.codec, reply, start, len(self._parse(reply).calls)).marks(0, [self._repeated])
        return [mark.token_index for mark in marks if mark.token_index > self._steered]

    def _force(self, reply: Items[int], start: int, hold: list[int]) -> None:
        for index in self._unsteered(reply, start):
            self._steer(index, index + 1)
        super()._force(reply, start, hold)

    async def _draw(self, start: int, deadline: float | None) -> list[int]:
        if self._repeated is Position.LAST_PROMPT and start - 1 > self._steered:
            self._steer(start - 1, start)
        if self._repeated in (None, Position.LAST_PROMPT):
            return await self._draw_once(start, deadline)
        # The other positions show only in what follows them. So a scout draws the reply, the real sequence takes its
        # tokens up to the first such position and is steered there, and so on until a scout finds none.
        while True:
            await self.context.compute(len(self.context.tokens) - 1)
            real, self.context = self.context, self.context.fork()
            try:
                reply = await self._draw_once(start, deadline)
                if not (indices := self._unsteered(reply, start)):
                    return reply
                real, self.context = self.context, real
            finally:
                real.close()
            watch, length = Watcher(self.codec, start, self.settings.positions), len(self.context.tokens)
            kept = reply[: indices[0] + 1 - start]
            held = [index - 1 for index, token in enumerate(kept, start) if watch(index, token) and index >= length]
            self._steer(indices[0], indices[0] + 1)
            self.context.append(kept[length - start :], hold=held)

    async def _draw_once(self, start: int, deadline: float | None) -> list[int]:
        sampling = self._sampling(start, deadline)
        if self._max_new_tokens:
            left = self._first_mark + 1 + self._max_new_tokens - len(self.context.tokens)
            sampling = replace(sampling, max_tokens=min(sampling.max_tokens, left))
        await self.context.sample(sampling)
        return self.context.tokens[start:]


def _intervention(change: Change, start: int, stop: int | None) -> Intervention:
    if change.kind == "erase":
        return Erase(change.layer, change.vector, change.centre, start=start, stop=stop)
    if change.kind == "replace":
        return Replace(change.layer, change.vector, start=start, stop=stop)
    return Add(change.layer, change.vector, change.amount, change.kind == "add_relative", start=start, stop=stop)


def _where_they_part(first: str, second: str) -> tuple[str, str]:
    same = next((at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other), 0)
    window = slice(max(same - MISMATCH_CHARS // 3, 0), same + 2 * MISMATCH_CHARS // 3)
    return first[window], second[window]
