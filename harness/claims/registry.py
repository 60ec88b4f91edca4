"""What enters a ledger without a model: registrations, and files."""

import json
from pathlib import Path

from pydantic import BaseModel

from harness.claims.banks import ClaimFile
from harness.store import write_json
from probing.claims import gate
from probing.claims.ledger import Ledger, Registered, sha256


def register_claim(path: str | Path, ledger: str | Path) -> Registered:
    """Freeze a claim file and the contents of its banks."""
    file = ClaimFile.read(path)
    return gate.register(Ledger(ledger), file.claim, file.hash)


def store(ledger: Ledger, name: str, record: BaseModel) -> dict[str, str]:
    """Write a record inside the ledger's folder, and give its entry for an event's `files`."""
    write_json(ledger.folder / name, json.loads(record.model_dump_json()))
    return {name: sha256((ledger.folder / name).read_bytes())}
