"""`rollprobe pairs` and `rollprobe claim`."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel

import harness
from harness.cli.common import Output, command
from harness.common.arguments import Progress
from harness.common.records import as_json
from harness.studies.settings import ClaimSettings, PairsSettings

ClaimArgument = Annotated[Path, typer.Argument(metavar="CLAIM", help="A claim in TOML.")]
LedgerOption = Annotated[Path, typer.Option("--ledger", metavar="DIR", help="The folder of the ledger and atlas.")]
LEDGER = Path("ledger")


@command("Pairs")
def pairs(
    file: Annotated[Path, typer.Argument(help="Rows of {good, bad}, or BLiMP's: JSON(L), CSV, parquet.")],
    settings: PairsSettings,
    progress: Progress,
) -> BaseModel:
    """Measure how much a model prefers the good text of each pair."""
    return harness.score_pairs(file, settings, progress)


@command()
def register(
    file: ClaimArgument,
    ledger: LedgerOption = LEDGER,
    trust_remote_code: Annotated[
        bool, typer.Option(help="Let the tokenizer of a bank's run use its own code.")
    ] = False,
) -> Output:
    """Freeze a claim and its banks before any result exists."""
    registered = harness.register_claim(file, ledger, trust_remote_code)
    return Output(
        as_json(registered), f"{registered.name} is registered in {ledger} since {registered.time} as {registered.hash}"
    )


@command("Margins", failed=lambda result: not result.passed)
def test(file: ClaimArgument, settings: ClaimSettings, progress: Progress, ledger: LedgerOption = LEDGER) -> BaseModel:
    """Test a registered claim. Exits 1 if it fails, and 2 if the gate refuses to test it."""
    return harness.attempt_claim(file, ledger, settings, progress)


@command()
def record(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="The folder that `rollprobe causal` wrote.")],
    ledger: LedgerOption = LEDGER,
) -> Output:
    """Enter a probe's causal verdict in the ledger."""
    recorded = harness.record_verdict(result, ledger)
    return Output(as_json(recorded), f"The verdict {recorded.verdict} is in {ledger} since {recorded.time}")


@command()
def ledger(ledger: LedgerOption = LEDGER) -> BaseModel:
    """Show every attempt, and the survival rate of correlational claims."""
    from probing.claims.history import read_history

    return read_history(ledger)
