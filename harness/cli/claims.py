"""`rollprobe pairs` and `rollprobe claim`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.claims.settings import ClaimSettings, PairsSettings
from harness.cli.common import JsonFlag, print_json, print_result, progress, reporting_errors, with_settings

app = typer.Typer()
claim = typer.Typer(help="Register causal claims, test them, and read their ledger.", no_args_is_help=True)
app.add_typer(claim, name="claim")

ClaimArgument = Annotated[Path, typer.Argument(metavar="CLAIM", help="A claim in TOML.")]
LedgerOption = Annotated[Path, typer.Option("--ledger", metavar="DIR", help="The folder of the ledger and atlas.")]
LEDGER = Path("ledger")


@app.command()
@reporting_errors
@with_settings(PairsSettings)
def pairs(
    file: Annotated[Path, typer.Argument(help="Rows of {good, bad}, or BLiMP's: JSON(L), CSV, parquet.")],
    settings: PairsSettings,
    as_json: JsonFlag = False,
) -> None:
    """Measure how much a model prefers the good text of each pair."""
    from harness.claims.scoring import score_pairs

    with progress("Pairs") as update:
        scores = score_pairs(file, settings, update)
    print_result(scores, as_json)


@claim.command()
@reporting_errors
def register(file: ClaimArgument, ledger: LedgerOption = LEDGER, as_json: JsonFlag = False) -> None:
    """Freeze a claim and its banks before any result exists."""
    from harness.claims.registry import register_claim

    registered = register_claim(file, ledger)
    if as_json:
        print_json(registered)
    else:
        print(f"{registered.name} is registered in {ledger} since {registered.time} as {registered.hash}")


@claim.command("test")
@reporting_errors
@with_settings(ClaimSettings)
def attempt(
    file: ClaimArgument, settings: ClaimSettings, ledger: LedgerOption = LEDGER, as_json: JsonFlag = False
) -> None:
    """Test a registered claim. Exits 1 if it fails, and 2 if the gate refuses to test it."""
    from harness.claims.attempt import attempt_claim

    with progress("Margins") as update:
        result = attempt_claim(file, ledger, settings, update)
    print_result(result, as_json)
    if not result.passed:
        raise typer.Exit(1)


@claim.command()
@reporting_errors
def record(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="The folder that `rollprobe causal` wrote.")],
    ledger: LedgerOption = LEDGER,
    as_json: JsonFlag = False,
) -> None:
    """Enter a probe's causal verdict in the ledger."""
    from harness.claims.registry import record_verdict

    recorded = record_verdict(result, ledger)
    if as_json:
        print_json(recorded)
    else:
        print(f"The verdict {recorded.verdict} is in {ledger} since {recorded.time}")


@claim.command("ledger")
@reporting_errors
def history(ledger: LedgerOption = LEDGER, as_json: JsonFlag = False) -> None:
    """Show every attempt, and the survival rate of correlational claims."""
    from probing.claims.history import read_history

    print_result(read_history(ledger), as_json)
