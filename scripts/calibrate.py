"""How often `rollprobe probe` gives each verdict on synthetic data whose truth is known. Exits 1 on a missed target."""

import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import typer

from harness.cli.common import JsonFlag, progress
from probing import ActivationDataset, ProbeSettings, analyse
from tests import synthetic


@dataclass(frozen=True)
class Case:
    make: Callable[[int], ActivationDataset]
    right: tuple[str, ...]
    target: float


CASES = {
    "noise": Case(synthetic.noise, ("no_signal", "confounded"), 0.92),
    "near_equal_turns": Case(synthetic.near_equal_turns, ("no_signal", "confounded"), 0.92),
    "length_only": Case(synthetic.length_only, ("confounded",), 0.92),
    "length_band": Case(partial(synthetic.length_only, count=54, shapes=("band",)), ("no_signal", "confounded"), 0.92),
    "beside_length": Case(synthetic.beside_length, ("signal",), 0),  # No target: it shows what caution costs.
    "planted": Case(synthetic.planted, ("signal",), 0.90),
}


def run_case(name: str, seeds: int) -> dict[str, object]:
    case, started = CASES[name], time.process_time()
    outcomes: Counter[str] = Counter()
    best = nested = 0.0
    with progress(name) as update:
        for seed in range(seeds):
            # L1 and PCA-K have no part in the verdict. Everything that has is at its default.
            report = analyse(case.make(seed), ProbeSettings(compare="none"))
            astray = name == "planted" and report.verdict == "signal" and report.best.layer != seed % len(report.sites)
            outcomes["signal_at_wrong_site" if astray else report.verdict] += 1
            assert report.best.nested
            best, nested = best + report.best.auroc, nested + report.best.nested.auroc
            update(seed + 1, seeds)
    return {
        "outcomes": dict(outcomes),
        "met": sum(outcomes[verdict] for verdict in case.right) / seeds >= case.target,
        "mean_best_auroc": round(best / seeds, 3),
        "mean_nested_auroc": round(nested / seeds, 3),
        "cpu_seconds": round(time.process_time() - started),
    }


def calibrate(
    cases: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(CASES)}. Default: all.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Datasets for each case, seeded 0, 1, 2...")] = 100,
    as_json: JsonFlag = False,
) -> None:
    if unknown := set(cases or ()) - set(CASES):
        raise typer.BadParameter(f"no case {unknown.pop()!r}; the choices: {', '.join(CASES)}")
    results = {name: run_case(name, seeds) for name in cases or CASES}
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        print("\n".join(f"{name}: {result}" for name, result in results.items()))
    raise typer.Exit(0 if all(result["met"] for result in results.values()) else 1)


if __name__ == "__main__":
    typer.run(calibrate)
