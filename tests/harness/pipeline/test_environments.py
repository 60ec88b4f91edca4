import asyncio
import signal
import threading

import pytest

from harness.common.concurrency import run_to_completion
from harness.pipeline.environments import opened
from tests.harness.doubling import Doubling


@pytest.mark.parametrize("opens_soon", [True, False])
def test_an_environment_still_opening_at_an_interrupt_is_closed_or_not_waited_for(monkeypatch, opens_soon):
    monkeypatch.setattr("harness.pipeline.environments.OPENING_SECONDS", 120 * opens_soon)
    cancelled = threading.Event()

    class Slow(Doubling):
        def open(self, instance):
            cancelled.wait(120)
            return super().open(instance)

    def interrupt():
        signal.raise_signal(signal.SIGINT)
        # Callbacks run in order, so this one follows the cancellation that the signal's handler asked for.
        if opens_soon:
            asyncio.get_running_loop().call_soon(cancelled.set)

    async def use(task):
        asyncio.get_running_loop().call_soon(interrupt)
        async with opened(task, task.instances()[0]):
            pytest.fail("the attempt went on")

    task = Slow()
    with pytest.raises(KeyboardInterrupt):
        run_to_completion(use(task))
    assert task.events == ["open", "close"] * opens_soon
    cancelled.set()
