#!/usr/bin/env python
"""How often each verdict is given on synthetic studies whose truth is known. Exits 1 on a missed target."""

import json
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.cli.common import JsonFlag
from harness.cli.progress import progress
from scripts.calibration import causal, guard, probes

FAMILIES = {"probes": probes.CASES, "guard": guard.CASES, "causal": causal.CASES}
CASES = {name: case for family in FAMILIES.values() for name, case in family.items()}


def run_case(name: str, seeds: int) -> dict[str, object]:
    case, started = CASES[name], time.process_time()
    outcomes: Counter[str] = Counter()
    figures = defaultdict(list)
    with progress(name) as update:
        for seed in range(seeds):
            trial = case.trial(seed)
            outcomes[trial.outcome] += 1
            for figure, value in trial.figures.items():
                figures[figure].append(value)
            update(seed + 1, seeds)
    return {
        "outcomes": dict(outcomes),
        "met": sum(outcomes[outcome] for outcome in case.right) / seeds >= case.target,
        **{f"mean_{figure}": round(fmean(values), 3) for figure, values in figures.items()},
        "cpu_seconds": round(time.process_time() - started),
    }


def calibrate(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join([*FAMILIES, *CASES])}. Default: all.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Studies for each case, seeded 0, 1, 2...")] = 100,
    as_json: JsonFlag = False,
) -> None:
    chosen = [case for name in names or CASES for case in FAMILIES.get(name, [name])]
    if unknown := set(chosen) - set(CASES):
        raise typer.BadParameter(f"no case {unknown.pop()!r}; the choices: {', '.join([*FAMILIES, *CASES])}")
    results = {}
    for name in chosen:
        results[name] = run_case(name, seeds)
        if not as_json:
            print(f"{name}: {results[name]}", flush=True)
    if as_json:
        print(json.dumps(results, indent=2))
    raise typer.Exit(0 if all(result["met"] for result in results.values()) else 1)


if __name__ == "__main__":
    typer.run(calibrate)
