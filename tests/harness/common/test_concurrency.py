import asyncio

from harness.common.concurrency import work_through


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
