"""Choosing instances by id, repository and language, and sampling them."""

from collections import Counter
from collections.abc import Callable, Sequence
from hashlib import sha256

from agents.errors import UserError
from tasks.swebench_pro.instance import Problem
from tasks.swebench_pro.settings import SWEBenchSettings

SPELLINGS = {"js": "javascript", "ts": "typescript", "go": "golang", "python": "py"}


def select(problems: Sequence[Problem], settings: SWEBenchSettings) -> list[Problem]:
    """Those that pass every filter. A name that matches nothing is an error, lest a typo shrink a study."""
    filters: list[tuple[str, Sequence[str], Callable[[Problem], list[str]]]] = [
        ("id", settings.ids, lambda p: [p.id]),
        ("repository", settings.repos, lambda p: [p.group or "", (p.group or "").rpartition("/")[2]]),
        ("language", settings.languages, lambda p: [p.language or "", SPELLINGS.get(str(p.language).lower(), "")]),
    ]
    chosen = list(problems)
    for kind, names, names_of in filters:
        wanted = {name.casefold() for name in names}
        known = {name.casefold() for problem in problems for name in names_of(problem)}
        if unknown := [name for name in names if name.casefold() not in known]:
            examples = sorted({names_of(problem)[0] for problem in problems} - {""})[: 2 if kind == "id" else 12]
            raise UserError(f"no instance has the {kind} {unknown[0]!r}; the data has, for example, {examples}")
        chosen = [p for p in chosen if not wanted or wanted.intersection(map(str.casefold, names_of(p)))]
    if not chosen:
        raise UserError("no instance passes all of the filters")
    return stratified(chosen, settings.sample, settings.sample_seed) if settings.sample else chosen


def stratified(problems: Sequence[Problem], size: int, seed: int) -> list[Problem]:
    """Repositories take turns, so they get equal shares until one runs out, and every prefix is balanced too.

    The order of the input does not matter, and a larger sample extends a smaller one.
    """
    if size > len(problems):
        raise UserError(f"a sample of {size} was asked for, but only {len(problems)} instances pass the filters")

    def lot(name: str | None) -> bytes:
        return sha256(f"{seed}/{name}".encode()).digest()

    taken: Counter[str | None] = Counter()
    turn = {}
    for problem in sorted(problems, key=lambda p: lot(p.id)):
        taken[problem.group] += 1
        turn[problem.id] = taken[problem.group], lot(problem.group)
    return sorted(problems, key=lambda p: turn[p.id])[:size]
