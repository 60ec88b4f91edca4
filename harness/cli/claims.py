"""`rollprobe pairs` and `rollprobe claim`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.common import JsonFlag, print_json, print_result, progress, with_settings
from harness.studies.claims.settings import ClaimSettings, PairsSettings

ClaimArgument = Annotated[Path, typer.Argument(metavar="CLAIM", help="A claim in TOML.")]
LedgerOption = Annotated[Path, typer.Option("--ledger", metavar="DIR", help="The folder of the ledger and atlas.")]
LEDGER = Path("ledger")


@with_settings(PairsSettings)
def pairs(
    file: Annotated[Path, typer.Argument(help="Rows of {good, bad}, or BLiMP's: JSON(L), CSV, parquet.")],
    settings: PairsSettings,
    as_json: JsonFlag = False,
) -> None:
    """Measure how much a model prefers the good text of each pair."""
    with progress("Pairs") as update:
        scores = harness.score_pairs(file, settings, update)
    print_result(scores, as_json)


def register(
    file: ClaimArgument,
    ledger: LedgerOption = LEDGER,
    trust_remote_code: Annotated[
        bool, typer.Option(help="Let the tokenizer of a bank's run use its own code.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Freeze a claim and its banks before any result exists."""
    registered = harness.register_claim(file, ledger, trust_remote_code)
    if as_json:
        print_json(registered)
    else:
        print(f"{registered.name} is registered in {ledger} since {registered.time} as {registered.hash}")


@with_settings(ClaimSettings)
def test(
    file: ClaimArgument, settings: ClaimSettings, ledger: LedgerOption = LEDGER, as_json: JsonFlag = False
) -> None:
    """Test a registered claim. Exits 1 if it fails, and 2 if the gate refuses to test it."""
    with progress("Margins") as update:
        result = harness.attempt_claim(file, ledger, settings, update)
    print_result(result, as_json)
    if not result.passed:
        raise typer.Exit(1)


def record(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="The folder that `rollprobe causal` wrote.")],
    ledger: LedgerOption = LEDGER,
    as_json: JsonFlag = False,
) -> None:
    """Enter a probe's causal verdict in the ledger."""
    recorded = harness.record_verdict(result, ledger)
    if as_json:
        print_json(recorded)
    else:
        print(f"The verdict {recorded.verdict} is in {ledger} since {recorded.time}")


def ledger(ledger: LedgerOption = LEDGER, as_json: JsonFlag = False) -> None:
    """Show every attempt, and the survival rate of correlational claims."""
    from probing.claims.history import read_history

    print_result(read_history(ledger), as_json)
