"""Starting a run, or adding to one only what belongs with the traces it holds."""

from typing import TYPE_CHECKING

from agents.errors import UserError
from harness.manifest import Manifest, Request, differences
from harness.store import Run

if TYPE_CHECKING:
    from harness.model import LoadedModel


def unfinished(run: Run, request: Request) -> list[str]:
    """The traces still to produce. Refuses a request that differs from the run's; needs no model."""
    if not _has_traces(run):
        return list(request.plan)
    _refuse(run, request.changes_from(run.manifest))
    stored = set(run.ids())
    return [id for id in request.plan if id not in stored]


def begin(run: Run, request: Request, model: "LoadedModel", can_think: bool) -> None:
    """Write the manifest, unless the run's traces come from another model or environment."""
    found = {"layers": tuple(model.engine.layers), "width": model.engine.width, "environment": model.environment}
    if _has_traces(run):
        _refuse(run, differences(run.manifest.model_dump(include=set(found)), found))
    run.write_manifest(
        Manifest.model_validate(dict(request) | found | {"can_think": can_think, "revision": model.revision})
    )


def _has_traces(run: Run) -> bool:
    """A run without any has nothing to disagree with, so its settings can still be put right."""
    return run.exists and bool(run.ids())


def _refuse(run: Run, changes: list[str]) -> None:
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(f"{run.path} cannot be resumed, because:{listed}\nUndo that, or choose another --out.")
