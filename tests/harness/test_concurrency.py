import asyncio
import signal
import threading

import pytest

from harness.concurrency import run_to_completion, work_through
from harness.rollout import opened
from tests.harness.doubling import Doubling


def test_quick_failures_do_not_stop_a_run_whose_slow_items_succeed():
    in_flight, most = set(), 0

    async def work(item):
        nonlocal most
        in_flight.add(item)
        most = max(most, len(in_flight))
        succeeds = item % 10 == 0
        await asyncio.sleep(0.01 * succeeds)
        in_flight.remove(item)
        return succeeds

    async def early_ones_mostly_fail(item):
        return await work(item if item < 14 else 10 * item)

    assert asyncio.run(work_through(range(40), early_ones_mostly_fail, 4)) == 0
    assert most == 4


@pytest.mark.parametrize("opens_soon", [True, False])
def test_an_environment_still_opening_at_an_interrupt_is_closed_or_not_waited_for(monkeypatch, opens_soon):
    monkeypatch.setattr("harness.rollout.OPENING_SECONDS", 120 * opens_soon)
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
        run_to_completion(use(task), threads=2)
    assert task.events == ["open", "close"] * opens_soon
    cancelled.set()
