"""The rules by which a claim is registered, admitted to a test, and granted level 3."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from probing.claims.ledger import (
    Event,
    Finished,
    Ledger,
    Refused,
    Registered,
    Started,
    Subject,
    judged_attempts,
    sha256,
)
from probing.claims.spec import Claim
from probing.errors import Refusal
from probing.files import exclusive


class AlreadyTested(Refusal):
    """The same test would give the same result. It is no new attempt, so the ledger does not record it."""


def register(ledger: Ledger, claim: Claim, frozen: str) -> Registered:
    """Freeze a claim under its name. Registering the same one again changes nothing."""
    with ledger.locked() as events:
        if (earlier := _registration(events, claim.name)) is None:
            ledger.append(earlier := Registered(name=claim.name, hash=frozen, claim=claim.model_dump(mode="json")))
        elif earlier.hash != frozen:
            _refuse(ledger, claim, f"the name is frozen to other contents, since {earlier.time}; choose a new name")
        return earlier


def check_registered(ledger: Ledger, claim: Claim, frozen: str) -> Registered:
    with ledger.locked() as events:
        if (earlier := _registration(events, claim.name)) is None:
            _refuse(ledger, claim, f"it is not registered in {ledger.folder}; run `rollprobe claim register` first")
        if earlier.hash != frozen:
            edited = [key for key, value in claim.model_dump(mode="json").items() if earlier.claim.get(key) != value]
            what = ", ".join(edited) or "the contents of a bank"
            _refuse(
                ledger, claim, f"edited since it was registered ({what}); restore it, or register it under a new name"
            )
        return earlier


@contextmanager
def admitted(ledger: Ledger, claim: Claim, subject: Subject, bank: Collection[str]) -> Iterator[int]:
    """`admit`, and keep the same test from starting again until the block has recorded its end."""
    test = sha256(f"{claim.name} {subject.all_weights or subject.weights} {subject.dtype}".encode())[:16]
    busy = AlreadyTested(f"claim {claim.name} is being tested on this model in {subject.dtype} by another command")
    with exclusive(ledger.folder / f".{test}.lock", busy):
        yield admit(ledger, claim, subject, bank)


def admit(ledger: Ledger, claim: Claim, subject: Subject, bank: Collection[str]) -> int:
    """Record the start of a registered claim's attempt, which spends its bank and seed. Returns its line."""
    with ledger.locked() as events:
        judged, registered, texts = judged_attempts(events), False, set(bank)
        for line, event in enumerate(events, 1):
            registered |= isinstance(event, Registered) and event.name == claim.name
            if not isinstance(event, Started):
                continue
            if event.name == claim.name:
                if line in judged and event.subject.measures_as(subject):
                    raise AlreadyTested(f"claim {claim.name} already has a result on this model in {subject.dtype}")
            elif event.subject.has_weights_of(subject) or event.subject.model == subject.model:
                spent = f"spent on this model by {event.name}"
                # Below level 2, claims may share a bank if they were all frozen before its first result.
                if (used := len(texts.intersection(event.bank))) and claim.level >= 1 + registered:
                    when = "" if registered else " before this claim was registered"
                    _refuse(ledger, claim, f"{used} texts of its bank were {spent}{when}; it needs a fresh bank")
                if claim.level >= 2 and event.seed == claim.seed:
                    _refuse(ledger, claim, f"seed {claim.seed} was {spent}; a replication needs a fresh seed")
        bases = [start.subject for start in judged.values() if start.name == claim.builds_on]
        if claim.builds_on and not any(map(subject.measures_as, bases)):
            # It could only fail, and would spend its bank for good.
            lack = "a result by another margin rule" if any(map(subject.computes_as, bases)) else "no result"
            _refuse(ledger, claim, f"{claim.builds_on} has {lack} on this model in {subject.dtype}; test that first")
        return ledger.append(Started(name=claim.name, subject=subject, seed=claim.seed, bank=tuple(sorted(texts))))


def lacking_support(events: Sequence[Event], claim: Claim, subject: Subject, layers: Collection[int]) -> str | None:
    """Why the claim that a level 3 claim builds on does not bear it, or None if it does."""
    passes = [
        event
        for event in events
        if isinstance(event, Finished)
        and event.outcome == "passed"
        and isinstance(start := events[event.started - 1], Started)
        and start.name == claim.builds_on
        and start.subject.measures_as(subject)
    ]
    registration = _registration(events, claim.builds_on)
    if not passes or registration is None:
        return "has not passed on this model and precision"
    base = Claim.model_validate(registration.claim)
    if base.level < 2:
        return f"has level {base.level}"
    if (base.behaviour, base.bank.generator) != (claim.behaviour, claim.bank.generator):
        return "is about another behaviour"
    if base.experiment.kinds == claim.experiment.kinds:
        return "used the same kind of intervention"
    if not (set(layers) <= set(passes[0].layers) or set(layers) >= set(passes[0].layers)):
        return "is about other layers"
    return None


def _registration(events: Sequence[Event], name: str | None) -> Registered | None:
    return next((event for event in events if isinstance(event, Registered) and event.name == name), None)


def _refuse(ledger: Ledger, claim: Claim, reason: str) -> NoReturn:
    ledger.append(Refused(name=claim.name, reason=reason))
    raise Refusal(f"claim {claim.name} refused: {reason}")
