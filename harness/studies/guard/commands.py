"""The functions behind `rollprobe assess` and `rollprobe refit`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from logging import getLogger
from pathlib import Path

from agents.errors import UserError
from agents.normal_form import unread_keys
from harness.collect.prompt_files import Prompt
from harness.common.arguments import OneOrMorePaths, Progress, as_list, silent
from harness.engine.loaded_model import LoadedModel
from harness.engine.settings import ModelSpec, WeightSettings
from harness.runs.unread import Unread
from harness.studies.guard.environment import LAPSED
from harness.studies.guard.guard import AgentProbeGuard
from harness.studies.guard.sources import open_gate
from harness.studies.settings import AssessSettings
from probing.guard.gate import Assessment, Gate
from probing.guard.promise import Basis
from tasks.rows import read_rows


def assess_prompts(
    sources: OneOrMorePaths, prompts: str | Path, settings: AssessSettings, progress: Progress = silent
) -> list[Assessment]:
    """Assess each row `{prompt or messages, tools?}` of a file."""
    rows = read_rows(prompts, Prompt)
    for line in Unread.of((row.chat.unread | unread_keys(row.model_extra or {}, ()) for row in rows), {}).lines:
        getLogger(__name__).warning(line)
    return AgentProbeGuard.load(sources, settings).assess_many([(row.given, row.chat.tools) for row in rows], progress)


def refit_guard(
    sources: OneOrMorePaths,
    out: str | Path,
    settings: WeightSettings,
    runs: Mapping[str, OneOrMorePaths] | None = None,
    progress: Progress = silent,
) -> Gate:
    """Recapture each probe's stored traces with this model, train it again on its own label, and save all in `out`.

    A probe knows the runs it was trained on; `runs` gives others, by the probe's name. A lone probe is saved as a
    probe, and anything else as a guard with its thresholds. A promise lapses with the probe that it was made for.
    """
    from harness.studies.guard.refit import refit_on_runs, stored_rows

    gate, runs, out = open_gate(sources), runs or {}, Path(out)
    if unknown := runs.keys() - gate.probes.keys():
        raise UserError(f"the guard has no probe {min(unknown)}; it has {', '.join(gate.probes)}")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists; choose a new or empty folder")
    data = {name: as_list(runs.get(name, probe.card.origin.datasets)) for name, probe in gate.probes.items()}
    rows = {name: stored_rows(name, probe, data[name]) for name, probe in gate.probes.items()}

    model = LoadedModel.load(ModelSpec.of(settings, layers=gate.layers), capture_only=True)
    probes = {
        name: refit_on_runs(probe, rows[name], data[name], model, progress) for name, probe in gate.probes.items()
    }
    refitted = replace(gate, probes=probes)
    if refitted.lapsed:
        logging.getLogger(__name__).warning(LAPSED)
    if gate.policy == Gate.of([gate.deciding]).policy and gate.basis == Basis():
        refitted.deciding.save(out)
    else:
        refitted.save(out)
    return refitted
