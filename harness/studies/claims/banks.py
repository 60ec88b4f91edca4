"""A claim file with the banks that it names, and the hash that freezes both."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

from agents.errors import UserError
from harness.common.records import validated
from probing.claims.ledger import sha256
from probing.claims.spec import Bank, Claim
from tasks.pairs import GENERATORS, Pair, held_out, neutral_text, read_pairs
from tasks.rows import read_toml

FEWEST_GROUPS = 8
"""Two for each half of each estimation set, and for each fold of the probe map."""


@dataclass(frozen=True)
class ClaimFile:
    claim: Claim
    folder: Path
    """What its paths are relative to."""
    bank: list[Pair]
    estimation: list[Pair]
    neutral: list[str]

    @classmethod
    def read(cls, path: str | Path, trust_remote_code: bool = False) -> Self:
        """A bank of a run's decisions loads that run's tokenizer."""
        path = Path(path)
        claim = validated(Claim, read_toml(path), str(path))
        pairs = partial(_pairs, folder=path.parent, trust_remote_code=trust_remote_code)
        estimation = _take(held_out(pairs(claim.estimation)), claim.estimation, f"{path}: [estimation]")
        bank = held_out(pairs(claim.bank), estimation)
        bank_name = f"{path}: [bank], less what it shares with [estimation],"
        neutral = neutral_text() if claim.experiment.skip else []
        return cls(claim, path.parent, _take(bank, claim.bank, bank_name), estimation, neutral)

    @property
    def hash(self) -> str:
        """Of the claim's values and of every text that its test reads. Comments and layout do not count."""
        banks = [[(p.good, p.bad, p.group, p.keys) for p in pairs] for pairs in (self.bank, self.estimation)]
        return sha256(json.dumps([self.claim.model_dump(), banks, self.neutral], sort_keys=True).encode())


def _pairs(bank: Bank, folder: Path, trust_remote_code: bool) -> Iterable[Pair]:
    if bank.generator:
        return GENERATORS[bank.generator](bank.seed or 0)
    if bank.run and bank.alternative:
        from harness.studies.claims.decisions import decision_pairs

        return decision_pairs(folder / bank.run, bank.alternative, bank.window, trust_remote_code)
    return read_pairs(folder / str(bank.file))


def _take(pairs: Iterator[Pair], bank: Bank, name: str) -> list[Pair]:
    taken = list(islice(pairs, bank.size))
    if len(taken) < (bank.size or 0):
        raise UserError(f"{name} has {len(taken)} distinct pairs, fewer than its size of {bank.size}")
    if (groups := len({pair.group for pair in taken})) < FEWEST_GROUPS:
        raise UserError(f"{name} has {len(taken)} pairs in {groups} groups; it needs {FEWEST_GROUPS} groups")
    return taken
