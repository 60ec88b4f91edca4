"""`merge`, which joins the shards of a job array."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli.common import JsonFlag, OutOption, print_summary, progress, reporting_errors

app = typer.Typer()


@app.command()
@reporting_errors
def merge(
    shards: Annotated[list[Path], typer.Argument(help="Every run that one command made with --shard.")],
    out: OutOption,
    as_json: JsonFlag = False,
) -> None:
    """Join the shards of a run, capture or replay into one run.

    The shards are left as they are. Exits 1 if a trace in them met an infrastructure error.
    """
    from harness.shards import merge_runs

    with progress("Traces") as update:
        summary = merge_runs(shards, out, update)
    print_summary(summary, as_json)
