"""What enters a ledger without a model: registrations, and the verdicts of `causal`."""

import json
from pathlib import Path

from pydantic import BaseModel

from harness.common.records import write_json
from harness.steering.causal.result import CausalResult
from harness.studies.claims.banks import ClaimFile
from probing.claims import admission
from probing.claims.ledger import Imported, Ledger, Registered, sha256


def register_claim(path: str | Path, ledger: str | Path, trust_remote_code: bool = False) -> Registered:
    """Freeze a claim file and the contents of its banks."""
    file = ClaimFile.read(path, trust_remote_code)
    return admission.register(Ledger(ledger), file.claim, file.hash)


def record_verdict(path: str | Path, ledger: str | Path) -> Imported:
    """Copy a result of `causal` into the ledger. Recording the same one again changes nothing."""
    result, book = CausalResult.load(path), Ledger(ledger)
    name = f"results/causal-{sha256(result.model_dump_json().encode())[:16]}.json"
    with book.locked() as events:
        for event in events:
            if isinstance(event, Imported) and name in event.files:
                return event
        event = Imported(
            name=result.label or "direction",
            model=result.model,
            verdict=result.verdict,
            probe=sha256(result.probe.model_dump_json().encode())[:16] if result.probe else None,
            survived=result.survived,
            files=store(book, name, result),
        )
        book.append(event)
    return event


def store(ledger: Ledger, name: str, record: BaseModel) -> dict[str, str]:
    """Write a record inside the ledger's folder, and give its entry for an event's `files`."""
    write_json(ledger.folder / name, json.loads(record.model_dump_json()))
    return {name: sha256((ledger.folder / name).read_bytes())}
