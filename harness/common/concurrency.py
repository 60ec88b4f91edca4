"""Running many traces at once from plain code, and stopping them cleanly."""

import asyncio
import signal
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

FAILURES_IN_A_ROW = 8


@contextmanager
def on_interrupt(handler: Callable[[int, Any], Any] = signal.default_int_handler) -> Iterator[None]:
    """Send Ctrl-C and SIGTERM to `handler`, which by default raises `KeyboardInterrupt` so that cleanup runs."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def run_to_completion(coroutine: Coroutine[Any, Any, T], threads: int) -> T:
    """Like `asyncio.run`, but it works inside a notebook's running loop and does not wait for abandoned threads.

    A first interrupt cancels the coroutine and raises `KeyboardInterrupt` once it has cleaned up; a second raises
    at once. A thread still in a tool or a grader ends when its sandbox is closed, which the caller does next.
    """
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(threads, "rollprobe"))
    main = loop.create_task(coroutine)

    def interrupt(*_: object) -> None:
        if main.cancelling():
            raise KeyboardInterrupt
        loop.call_soon_threadsafe(main.cancel)

    def drive() -> T:
        try:
            return loop.run_until_complete(main)
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            if left := asyncio.all_tasks(loop):
                for task in left:
                    task.cancel()
                loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))
            loop.close()

    with on_interrupt(interrupt):
        if not _loop_is_running():
            return drive()
        with ThreadPoolExecutor(1) as own_thread:
            return own_thread.submit(drive).result()


def _loop_is_running() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


def call(blocking: bool, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """Start a task's function: in a thread if it may block, else here and now."""
    loop = asyncio.get_running_loop()
    if blocking:
        return loop.run_in_executor(None, function, *arguments)
    done: asyncio.Future[T] = loop.create_future()
    done.set_result(function(*arguments))
    return done


async def write(function: Callable[..., None], *arguments: Any) -> None:
    """Write in a thread. A cancelled caller waits for it, so that nothing is written after a run's lock is gone."""
    writing = call(True, function, *arguments)
    try:
        await asyncio.shield(writing)
    except asyncio.CancelledError:
        await asyncio.gather(writing, return_exceptions=True)
        raise


async def work_through(items: Iterable[T], work: Callable[[T], Awaitable[bool]], width: int) -> int:
    """Await `work`, which says whether it succeeded, on `width` items at a time. Returns how many were never tried.

    Failures come back sooner than successes, so a streak of them only holds new items back. The rest is given up
    once everything in flight has failed too.
    """
    waiting, changed = deque(items), asyncio.Condition()
    active = streak = 0

    async def worker() -> None:
        nonlocal active, streak
        while True:
            async with changed:
                while waiting and active and streak >= FAILURES_IN_A_ROW:
                    await changed.wait()
                if not waiting or streak >= FAILURES_IN_A_ROW:
                    return
                item = waiting.popleft()
                active += 1
            succeeded = await work(item)
            async with changed:
                active -= 1
                streak = 0 if succeeded else streak + 1
                changed.notify_all()

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(width):
                group.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return len(waiting)
