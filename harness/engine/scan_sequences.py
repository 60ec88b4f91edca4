"""Scans of long texts, through the engine's sequences. A context is computed once, and forked for each condition."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from harness.engine.engine import Engine
from harness.engine.sequence import Sequence as EngineSequence
from harness.engine.token_pairs import Condition, TokenPair


async def margins(
    engine: Engine, pairs: Sequence[TokenPair], conditions: Sequence[Condition], advance: Callable[[int], None]
) -> tuple[Tensor, Tensor]:
    """Margins [conditions, pairs], and the summed norms [conditions, 2] of the changes intended and made."""
    margins_CP, norms_C2 = (
        torch.zeros(len(conditions), len(pairs), dtype=torch.float64),
        torch.zeros(len(conditions), 2),
    )
    together = max(engine.max_sequences // 2, 1)
    async for number, context in _contexts(engine, pairs):
        for at in range(0, len(conditions), together):
            group = slice(at, at + together)
            found = await asyncio.gather(*(_margin(context, pairs[number], each) for each in conditions[group]))
            margins_CP[group, number] = torch.tensor([margin for margin, _ in found], dtype=torch.float64)
            norms_C2[group] += torch.stack([norms for _, norms in found])
            advance(len(found))
    return margins_CP, norms_C2


async def residuals(engine: Engine, pairs: Sequence[TokenPair], layers: Sequence[int]) -> dict[int, Tensor]:
    """For each pair's number, [layers, the good text's tokens then the bad one's, width]."""

    async def capture(context: EngineSequence, text: tuple[int, ...]) -> Tensor:
        indices = range(len(context.tokens), len(context.tokens) + len(text))
        with context.fork() as sequence:
            sequence.append(text, hold=indices)
            await sequence.capture(indices)
        return torch.stack([sequence.captured[index][list(layers)] for index in indices], dim=1)

    return {
        number: torch.cat(
            await asyncio.gather(capture(context, pairs[number].good), capture(context, pairs[number].bad)), 1
        )
        async for number, context in _contexts(engine, pairs)
    }


async def _contexts(engine: Engine, pairs: Sequence[TokenPair]) -> AsyncIterator[tuple[int, EngineSequence]]:
    """In sorted order the decision points of one trace follow each other, so each context extends the last."""
    sequence = engine.sequence()
    try:
        for number in sorted(range(len(pairs)), key=lambda n: pairs[n].context):
            context = list(pairs[number].context)
            if context[: len(sequence.tokens)] != sequence.tokens:
                sequence.close()
                sequence = engine.sequence()
            sequence.append(context[len(sequence.tokens) :])
            await sequence.compute(len(context))
            yield number, sequence
    finally:
        sequence.close()


async def _margin(context: EngineSequence, pair: TokenPair, condition: Condition) -> tuple[float, Tensor]:
    shift, shared = len(context.tokens), pair.shared
    moved = (replace(i, start=i.start + shift, stop=None if i.stop is None else i.stop + shift) for i in condition)
    with context.fork(moved) as good:
        good.append(pair.good[:shared])
        await good.compute(shift + shared)
        with good.fork() as bad:
            unscored = max(shared, 1)
            good.append(pair.good[shared:unscored])
            bad.append(pair.bad[shared:unscored])
            scores = await asyncio.gather(good.score(pair.good[unscored:]), bad.score(pair.bad[unscored:]))
    effects = [effect[2:] for side in (good, bad) for applied in side.applied.values() for effect in applied.values()]
    return sum(scores[0]) - sum(scores[1]), torch.tensor(effects).view(-1, 2).sum(0)
