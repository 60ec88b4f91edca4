"""Keeping recent conversations in the engine, so that one that has grown costs only its new tokens."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from harness.pipeline.forcing import extend
from harness.runs.activations import Activations

if TYPE_CHECKING:
    from harness.engine import Engine, Sequence as EngineSequence

KEPT = 8


class ConversationCache:
    """Recurrent state cannot be rolled back, so a sequence is only ever continued, and never cut."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._kept: list[EngineSequence] = []

    async def capture(self, token_ids: Sequence[int], indices: Collection[int], passing: int = 0) -> Activations:
        """The last `passing` tokens may not be there next time, so they are computed on a copy."""
        tokens = list(token_ids)
        sequence = self._take(tokens, indices)
        try:
            if passing:
                lasting = tokens[: max(len(tokens) - passing, 0)]
                sequence.append(lasting[len(sequence.tokens) :])
                await sequence.compute(len(sequence.tokens))
                with sequence.fork() as copy:
                    await extend(copy, tokens, indices)
            else:
                await extend(copy := sequence, tokens, indices)
        except BaseException:
            sequence.close()
            raise
        self._kept.append(sequence)
        if len(self._kept) > min(KEPT, self._engine.max_sequences):
            self._kept.pop(0).close()
        return Activations.of({index: copy.captured[index] for index in indices}, self._engine)

    def clear(self) -> None:
        while self._kept:
            self._kept.pop().close()

    def _take(self, tokens: list[int], indices: Collection[int]) -> "EngineSequence":
        def serves(sequence: "EngineSequence") -> bool:
            length = len(sequence.tokens)
            agrees = sequence.tokens[: len(tokens)] == tokens[:length]
            return agrees and all(index in sequence.captured for index in indices if index < length)

        best = max(filter(serves, self._kept), key=lambda sequence: len(sequence.tokens), default=None)
        if best is None:
            return self._engine.sequence()
        self._kept.remove(best)
        return best
