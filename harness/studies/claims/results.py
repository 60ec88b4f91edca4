"""The record of a tested claim. Every attempt keeps one; on a pass it is also published as an atlas card."""

from typing import Literal

from probing.claims.criteria import Check
from probing.claims.evidence import Evidence, Measured
from probing.claims.margin_rule import AFTER_FIRST_TOKEN, MarginRule, described
from probing.claims.spec import Claim


class Provenance(Measured):
    claim_hash: str
    registered: str
    ledger_line: int
    earlier_attempts: int
    """Attempts of any claim that this ledger saw start before this one."""
    model: str
    revision: str | None
    environment: dict[str, str]
    margin_rule: MarginRule = AFTER_FIRST_TOKEN
    start_token: str | None = None
    """None too for a bank of a run's decisions, which follow their trace."""

    @property
    def scored(self) -> str:
        return described(self.margin_rule, self.start_token)


class ClaimResult(Measured):
    kind: Literal["claim"] = "claim"
    format_version: Literal[1] = 1
    passed: bool
    level: int | None
    """The level granted: the one sought, or none."""
    card: str | None
    """Its path inside the ledger's folder."""
    claim: Claim
    checks: tuple[Check, ...]
    provenance: Provenance
    evidence: Evidence

    def __str__(self) -> str:
        found = self.evidence
        verdict = f"PASSED at level {self.level}. Card: {self.card}" if self.passed else "FAILED. No card is written."
        return "\n".join(
            [
                verdict,
                f"{self.claim.name} on {self.provenance.model} ({self.provenance.environment['dtype']})",
                f"baseline margin {found.baseline}, accuracy {found.accuracy:.3f}, on {len(found.groups)} pairs "
                f"({self.provenance.scored})",
                *map(str, self.checks),
            ]
        )
