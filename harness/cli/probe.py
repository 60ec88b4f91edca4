"""`rollprobe probe`: sweep a dataset for a label, or score a saved probe on it."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import harness
import probing
from agents.errors import UserError
from harness.cli.common import JsonFlag, VerboseFlag, print_result, reporting_errors, with_settings
from harness.cli.progress import progress, say
from probing.settings import ProbeSettings


@reporting_errors
@with_settings(ProbeSettings)
def probe(
    datasets: Annotated[list[Path], typer.Argument(metavar="DATASET...", help="Runs, or exported parquet.")],
    settings: ProbeSettings,
    out: Annotated[Path | None, typer.Option(metavar="PROBE", help="Save the best probe in this folder.")] = None,
    saved: Annotated[
        Path | None, typer.Option("--evaluate", metavar="PROBE", help="Score this saved probe, and train none.")
    ] = None,
    as_json: JsonFlag = False,
    in_full: VerboseFlag = False,
) -> None:
    """Probe every layer and position for a label, with controls, and give a verdict."""
    if saved:
        unused = sorted(settings.model_fields_set - {"label", "threshold"}) + (["out"] if out else [])
        if unused:
            raise UserError(f"--evaluate trains nothing, so it does not take --{unused[0].replace('_', '-')}")
        trained = probing.Probe.load(saved)
        dataset = harness.load_dataset(datasets, trained.card.settings.control)
        print_result(probing.evaluate(trained, dataset, settings.label, settings.threshold), as_json)
        return
    if out and settings.label:
        from harness.studies.probes import analysis_destination

        analysis_destination(out, settings.label).earlier()
    dataset = harness.load_dataset(datasets, settings.control + settings.baseline)
    with progress("Sites and permutations") as update:
        report = probing.analyse(dataset, settings, update)
    # Printed first, so that a folder that cannot be written does not cost the analysis.
    print_result(report, as_json, in_full)
    if out:
        trained = harness.save_probe(dataset, report, datasets, out)
        say(f"Saved the probe ({report.verdict}) in {out}", sys.stderr)
        if not trained.card.canaries:
            needs = "a position of one token, unsteered traces, and a traces.parquet beside an export"
            say(f"It has no canaries, so it cannot guard: they need {needs}.", sys.stderr)
