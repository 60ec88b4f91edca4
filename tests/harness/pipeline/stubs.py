"""Work without a model, for workers that must start quickly."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

from harness.pipeline.work import Work


@dataclass(kw_only=True)
class Drifting(Work):
    """Has another version of torch in each process, and dies of any order."""

    drifts: bool = True

    def load(self):
        engine = SimpleNamespace(layers=[0], width=1, max_context=1)
        environment = {"torch": str(os.getpid() * self.drifts)}
        return SimpleNamespace(
            engine=engine, environment=environment, revision=None, adapter=None, codec=SimpleNamespace(can_think=False)
        )

    def room(self, model):
        return 1

    async def produce(self, model, order, saved, save):
        os._exit(1)
