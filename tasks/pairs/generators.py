"""Seeded banks of subject-verb agreement and of arithmetic.

Pairs come in groups of two in which every word occurs as often in a good sentence as in a bad one, so no single word
gives the label away. Each sentence frame belongs to one seed, so banks with different seeds share no sentence.
"""

import math
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from agents.errors import UserError
from tasks.pairs.bank import Pair

SEEDS = 1000

_OWNERS = ["the", "my", "our", "your", "her", "his", "their"]
_PEOPLE = """actor agent artist athlete author baker banker boy brother builder captain clerk coach cook cousin
customer dancer dentist designer doctor driver editor engineer farmer friend girl guard guest guide hunter inspector
judge king lawyer leader manager mayor mechanic musician neighbor nurse officer owner painter patient pilot player poet
priest professor reporter sailor scientist senator singer sister soldier student surgeon teacher tourist visitor worker
writer""".split()  # noqa: SIM905
_PLACES = """bank barn boat bridge building cabin cabinet camp car castle chair counter desk door elevator farm fence
field fountain garden gate hill hotel house lake lamp machine market mirror office park pillar pond pool river road
school shop sign statue store table tent tower train tree truck window""".split()  # noqa: SIM905
_LINKS = ["near", "behind", "beside", "by", "at", "next to", "opposite", "beyond"]
_VERBS = [("is", "are"), ("was", "were"), ("seems", "seem"), ("looks", "look")]
_STATES = ["angry", "busy", "calm", "happy", "hungry", "lost", "nervous", "quiet", "ready", "sad", "tired", "young"]

_NAMES = """Adam Alice Amy Anna Ben Carl Clara Dan David Emma Eric Eva Frank Grace Henry Jack Jane John Kate Leo Lisa
Lucy Mark Mary Max Nina Paul Rosa Ruth Sam Sara Tom""".split()  # noqa: SIM905
_THINGS = """apples bags balls beads books bottles bricks buttons cakes candles cards coins cookies cups eggs flowers
hats keys lemons marbles nails oranges pears pens plates rings seeds shells spoons stamps stones toys""".split()  # noqa: SIM905
_TERMS = range(5, 50)  # Every sum has two digits, so length says nothing.


def _frames(seed: int, *slots: Sequence[Any]) -> Iterator[list[Any]]:
    """The seed's own choices of one value for each slot, in random order."""
    if not 0 <= seed < SEEDS:
        raise UserError(f"a generator's seed is from 0 to {SEEDS - 1}, not {seed}")
    blocks = list(range(math.prod(map(len, slots)) // SEEDS))
    random.Random(seed).shuffle(blocks)
    for block in blocks:
        # Each block of consecutive frames gives one to each seed, turned so that no seed is tied to a word.
        number, frame = block * SEEDS + (seed + zlib.crc32(str(block).encode())) % SEEDS, []
        for slot in slots:
            number, choice = divmod(number, len(slot))
            frame.append(slot[choice])
        yield frame


def agreement(seed: int) -> Iterator[Pair]:
    """`The pilot near our boats is tired` against `are`, then the same with `pilots`."""
    rng = random.Random(f"agreement {seed}")
    for owner, person, link, other, place, ending in _frames(
        seed, _OWNERS, _PEOPLE, _LINKS, _OWNERS, _PLACES, ["", "s"]
    ):
        verbs, state = rng.choice(_VERBS), rng.choice(_STATES)
        stems = [f"{owner.capitalize()} {subject} {link} {other} {place}{ending}" for subject in (person, f"{person}s")]
        for stem, right, wrong in zip(stems, verbs, reversed(verbs), strict=True):
            yield Pair(f"{stem} {right} {state}", f"{stem} {wrong} {state}", stems[0])


def arithmetic(seed: int) -> Iterator[Pair]:
    """Two sums, each with its own answer against the other's."""
    problems = (
        (f"{name} counted {things}: {first} + {second} =", first + second)
        for name, things, first, second in _frames(seed, _NAMES, _THINGS, _TERMS, _TERMS)
    )
    for (stem, total), (other_stem, other_total) in zip(problems, problems, strict=False):
        if total != other_total:
            yield Pair(f"{stem} {total}", f"{stem} {other_total}", stem)
            yield Pair(f"{other_stem} {other_total}", f"{other_stem} {total}", stem)


GENERATORS: dict[str, Callable[[int], Iterator[Pair]]] = {"agreement": agreement, "arithmetic": arithmetic}
