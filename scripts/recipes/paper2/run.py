#!/usr/bin/env python
"""The six runs of the causal-verification paper. All are registered before the first is tested."""

import re
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.common import print_result, reporting_errors, with_settings
from harness.cli.progress import progress
from harness.studies.claims.attempt import attempt_claim
from harness.studies.claims.registry import register_claim
from harness.studies.settings import ClaimSettings
from probing.claims.admission import AlreadyTested
from probing.claims.history import read_history


@reporting_errors
@with_settings(ClaimSettings)
def main(
    settings: ClaimSettings,
    ledger: Annotated[Path, typer.Option(metavar="DIR", help="The folder of the ledger and atlas.")] = Path("ledger"),
    pairs: Annotated[int, typer.Option(help="Pairs in each bank. Another number makes other claims.")] = 192,
) -> None:
    """Test the six claims on Qwen3-0.6B or on --model. The same command resumes."""
    paths = []
    (ledger / "claims").mkdir(parents=True, exist_ok=True)
    for source in sorted(Path(__file__).parent.glob("*.toml")):
        paths.append(ledger / "claims" / f"{source.stem}.{pairs}.toml")
        paths[-1].write_text(re.sub(r"(?m)^size = 192$", f"size = {pairs}", source.read_text()))
        register_claim(paths[-1], ledger)
    for path in paths:
        try:
            with progress(path.stem) as update:
                result = attempt_claim(path, ledger, settings, update)
            print_result(result, as_json=False)
        except AlreadyTested as refusal:
            print(refusal)
        print(flush=True)
    print_result(read_history(ledger), as_json=False)


if __name__ == "__main__":
    typer.run(main)
