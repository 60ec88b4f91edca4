"""Starting a run, or adding to one only what belongs with the traces it holds."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Self

from agents.errors import UserError
from agents.trace import Record
from harness.manifest import Manifest, Request
from harness.store import Run
from probing.changes import differences

if TYPE_CHECKING:
    from harness.model import LoadedModel


class Facts(Record):
    """What a run needs to know of a loaded model, which may be on another machine."""

    layers: tuple[int, ...]
    width: int
    environment: dict[str, str]
    revision: str | None
    can_think: bool
    max_context: int
    rollprobe_version: str

    @classmethod
    def of(cls, model: "LoadedModel") -> Self:
        return cls(
            layers=tuple(model.engine.layers),
            width=model.engine.width,
            environment=model.environment,
            revision=model.revision,
            can_think=model.can_think,
            max_context=model.engine.max_context,
            rollprobe_version=version("rollprobe"),
        )


def unfinished(run: Run, request: Request) -> list[str]:
    """The traces still to produce. Refuses a request that differs from the run's; needs no model."""
    if not _has_traces(run):
        return list(request.plan)
    _refuse(run, request.changes_from(run.manifest))
    stored = set(run.ids())
    return [id for id in request.plan if id not in stored]


def begin(run: Run, request: Request, model: "LoadedModel | Facts", can_think: bool) -> None:
    """Write the manifest, unless the run's traces come from another model or environment."""
    facts = model if isinstance(model, Facts) else Facts.of(model)
    found = facts.model_dump(include={"layers", "width", "environment"})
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
