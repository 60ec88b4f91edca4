"""What a command writes while it works: a bar on a terminal, and a line now and then in a log."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import TextIO

from harness.common.arguments import Progress

SHORTEST_GAP, LONGEST_GAP = 10, 300
"""Seconds between two lines of a log. Within these, the gap is as long as the time so far."""
FEWEST_FOR_A_RATE = 16
"""A batch works on many traces at once, so the time of the first few says little."""


def say(text: str, stream: TextIO) -> None:
    """A reader that has had enough, as `head` does, is no error and stops no work."""
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def progress(description: str) -> Iterator[Progress]:
    """Yield `update(done, total)`, which writes to stderr."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress as Bar, TimeElapsedColumn

    console = Console(stderr=True)
    # Whatever a user's task or label prints must not break the JSON on stdout.
    with redirect_stdout(sys.stderr):
        if not console.is_terminal:
            # transformers would fill a log with its own bars.
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
            yield ProgressLog(description)
            return
        with Bar(*Bar.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn(), console=console) as bar:
            task = bar.add_task(description, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)


class ProgressLog:
    """The rate counts from the first report, so neither loading nor what an earlier command did is part of it."""

    def __init__(self, description: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._description, self._clock = description, clock
        self._began = self._logged = clock()
        self._first: tuple[float, int] | None = None
        self._last = (-1, -1)

    def __call__(self, done: int, total: int) -> None:
        now, was, self._last = self._clock(), self._last, (done, total)
        if self._first is None or done < was[0]:  # a further stage of the command
            self._first = (now, done)
        gap = min(max(self._logged - self._began, SHORTEST_GAP), LONGEST_GAP)
        if was == self._last or (done < total and (now - self._logged < gap or not done)):
            return
        self._logged, line = now, f"{self._description}: {done}/{total}"
        seconds, counted = now - self._first[0], done - self._first[1]
        if seconds > 0 and counted >= min(FEWEST_FOR_A_RATE, max(total / 4, 1)):
            rate = counted / seconds
            line += f", {rate:,.{int(rate < 100)}f} a second" if rate >= 1 else f", {1 / rate:,.1f} s each"
            line += f", about {timedelta(seconds=round((total - done) / rate))} left" * (done < total)
        say(line, sys.stderr)
