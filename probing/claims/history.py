"""The ledger as people read it: one row an attempt, and the survival rate."""

from pathlib import Path

from probing.claims.ledger import Event, Finished, Imported, Ledger, Refused, Registered, Started, judged_attempts
from probing.claims.margin_rule import AFTER_FIRST_TOKEN, MarginRule, described
from probing.errors import Refusal
from probing.report import aligned
from probing.settings import Record


class Attempt(Record):
    time: str
    name: str
    outcome: str
    """passed, failed, refused, error, interrupted, a probe's verdict, or unfinished: running, or killed."""
    model: str | None = None
    dtype: str | None = None
    margin_rule: MarginRule | None = None
    superseded: bool = False
    """The same test was judged again by a later margin rule, and that result counts in its place."""
    level_sought: int | None = None
    level: int | None = None
    survived: bool | None = None
    detail: str = ""
    files: tuple[str, ...] = ()


class History(Record):
    format_version: int = 1
    attempts: tuple[Attempt, ...]
    untested: tuple[str, ...]
    correlational: int
    """Claims and probes whose finding was put to a causal test, each counted once."""
    survived: int
    """Those that held in every such test."""
    survival_rate: float | None

    @property
    def notes(self) -> list[str]:
        numbered = list(enumerate(self.attempts, 1))
        listed = {
            "Registered and not tested": self.untested,
            f"Margins with the {described(AFTER_FIRST_TOKEN)}": [
                f"#{number}" for number, each in numbered if each.margin_rule == AFTER_FIRST_TOKEN
            ],
            "Tested again with every token scored, so not in the survival rate": [
                f"#{number}" for number, each in numbered if each.superseded
            ],
        }
        return [f"{what}: {', '.join(names)}" for what, names in listed.items() if names]

    def __str__(self) -> str:
        rows = [("#", "claim", "model", "outcome", "level", "")]
        for number, each in enumerate(self.attempts, 1):
            level = (
                "" if each.level_sought is None else f"{'-' if each.level is None else each.level}/{each.level_sought}"
            )
            model = " ".join(filter(None, (each.model, each.dtype)))
            rows.append((str(number), each.name, model, each.outcome, level, each.detail))
        lines = aligned(rows, left=len(rows[0])) + self.notes
        rate = "" if self.survival_rate is None else f" ({self.survival_rate:.0%})"
        return "\n".join([*lines, f"Correlational claims that survived: {self.survived} of {self.correlational}{rate}"])


def read_history(folder: str | Path) -> History:
    """Every attempt in a ledger, after checking it and the results and cards that it names for damage."""
    ledger = Ledger(folder)
    if not ledger.exists:
        raise Refusal(f"there is no ledger in {folder}; `rollprobe claim register` starts one")
    events = ledger.events()
    sought = {event.name: event.claim["level"] for event in events if isinstance(event, Registered)}
    attempts: dict[int, Attempt] = {}
    superseded = _superseded(events)
    for line, event in enumerate(events, 1):
        if isinstance(event, Refused):
            attempts[line] = Attempt(time=event.time, name=event.name, outcome="refused", detail=event.reason)
        elif isinstance(event, Started):
            known = event.subject.model_dump(include={"model", "dtype", "margin_rule"})
            known |= {"level_sought": sought[event.name], "superseded": line in superseded}
            attempts[line] = Attempt(time=event.time, name=event.name, outcome="unfinished", **known)
        elif isinstance(event, Finished):
            ledger.check_files(event.files)
            begun = attempts[event.started]
            level = begun.level_sought if event.outcome == "passed" else None
            ending = event.model_dump(include={"outcome", "detail", "survived"})
            attempts[event.started] = begun.model_copy(update=ending | {"level": level, "files": tuple(event.files)})
        elif isinstance(event, Imported):
            ledger.check_files(event.files)
            known = event.model_dump(include={"time", "name", "model", "survived"})
            detail = "a probe's causal checks, not registered"
            attempts[line] = Attempt(outcome=event.verdict, detail=detail, files=tuple(event.files), **known)
    tested = {event.name for event in events if isinstance(event, Started)}
    held: dict[tuple[str, str | None], bool] = {}
    for line, attempt in attempts.items():
        if attempt.survived is not None and not attempt.superseded:
            finding = (attempt.name, event.probe if isinstance(event := events[line - 1], Imported) else None)
            held[finding] = held.get(finding, True) and attempt.survived
    verdicts = held.values()
    return History(
        attempts=tuple(attempts.values()),
        untested=tuple(name for name in sought if name not in tested),
        correlational=len(verdicts),
        survived=sum(verdicts),
        survival_rate=sum(verdicts) / len(verdicts) if verdicts else None,
    )


def _superseded(events: list[Event]) -> set[int]:
    """The lines that start judged attempts whose claim was later judged on the same model and precision."""
    judged = judged_attempts(events)
    return {
        line
        for line, one in judged.items()
        if any(
            at > line and one.name == two.name and one.subject.computes_as(two.subject) for at, two in judged.items()
        )
    }
