"""Forcing known tokens through the model and capturing some of them. Nothing is sampled and no tool runs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from harness.concurrency import run_to_completion, work_through
from harness.rollout import collected
from harness.store import Activations

if TYPE_CHECKING:
    from harness.engine import Engine
    from harness.engine import Sequence as EngineSequence

Key = TypeVar("Key")


async def extend(sequence: "EngineSequence", token_ids: Sequence[int], indices: Collection[int]) -> None:
    """Capture `indices` of `token_ids` on a sequence that holds some start of them. What follows the last is left."""
    held = len(sequence.tokens)
    wanted = [index for index in indices if index >= held]
    sequence.append(token_ids[held : max(wanted, default=-1) + 1], hold=wanted)
    await sequence.capture(wanted)


async def force(engine: "Engine", token_ids: Sequence[int], indices: Collection[int]) -> Activations:
    """The engine's layers at `indices`, such as those of a stored trace's marks."""
    with engine.sequence() as sequence:
        await extend(sequence, token_ids, indices)
        return collected(sequence.captured, engine.layers, engine.width)


def force_each(
    engine: "Engine",
    jobs: Iterable[tuple[Key, Sequence[int], Collection[int]]],
    keep: Callable[[Key, Activations], None],
) -> None:
    """`force` each `(key, token_ids, indices)`, a batch at a time, and hand the results to `keep` as they come."""
    pending = iter(jobs)

    async def worker(_: int) -> bool:
        for key, token_ids, indices in pending:
            keep(key, await force(engine, token_ids, indices))
        return True

    run_to_completion(work_through(range(engine.max_sequences), worker, engine.max_sequences), threads=1)
