"""What a replay asks of an engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from agents.errors import UserError
from harness.checkpoints import Save
from harness.crew import Work
from harness.model import LoadedModel
from harness.replay.arms import Arm
from harness.replay.settings import ReplaySettings
from harness.replay.trunk import Parent, Trunk, arms_at_once
from harness.settings import CaptureSettings, RunSettings
from harness.store import Activations, StoredTrace
from tasks.base import Instance


def load_as_recorded(made_with: RunSettings | CaptureSettings, environment: Mapping[str, Any]) -> LoadedModel:
    model = LoadedModel.load(made_with)
    found = model.environment
    for key, what in {"weights": "weights", "tokenizer": "tokenizer or chat template"}.items():
        if found[key] != environment[key]:
            raise UserError(f"the run to replay was not made with the {what} of {made_with.model}")
    return model


@dataclass(kw_only=True)
class Arms(Work):
    """Arms arrive parent by parent, so only the latest parent's trunk is kept for arms to come."""

    settings: ReplaySettings
    made_with: RunSettings | CaptureSettings
    environment: Mapping[str, Any]
    shared: Callable[[], LoadedModel] | None
    _latest: Trunk | None = None

    def load(self, changes: Mapping[str, Any]) -> LoadedModel:
        if self.shared:
            return self.shared()
        return load_as_recorded(self.made_with.model_copy(update=changes), self.environment)

    def room(self, model: LoadedModel) -> int:
        return arms_at_once(model.engine, self.settings)

    async def produce(
        self, model: LoadedModel, order: tuple[str, Parent, Instance | None, Arm], save: Save
    ) -> tuple[StoredTrace, Activations]:
        id, parent, instance, arm = order
        trunk = self._latest
        if trunk is None or trunk.parent.stored.id != parent.stored.id:
            self.release()
            trunk = self._latest = Trunk(model, parent, self.settings, 1, self.task, instance)
        trunk.hold()
        try:
            return await trunk.grow(id, arm)
        except Exception:
            # The trunk itself may be what failed, so a retry gets a new one.
            if trunk is self._latest:
                self.release()
            raise

    def release(self) -> None:
        if self._latest:
            self._latest.release()
        self._latest = None
