"""How fast a run was made. It is kept apart from the traces, so that equal runs have equal traces."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from agents.trace import Record, Turn
from harness.common.records import read_record, write_json
from harness.runs.store import Run

TIMINGS_FILE = "timings.json"


class Throughput(Record):
    seconds: float
    """Wall time of rollouts, tools and grading, once the model is loaded and the task prepared."""
    traces: int
    sampled_tokens: int

    @property
    def rates(self) -> dict[str, str]:
        """By unit. Replies that were forced have no rate of tokens."""
        rates = {"traces an hour": 3600 * self.traces, "sampled tokens a second": self.sampled_tokens}
        return {unit: f"{count / self.seconds:,.1f}" for unit, count in rates.items() if count}

    def __str__(self) -> str:
        return ", ".join(f"{rate} {unit}" for unit, rate in self.rates.items())


class _Timings(Record):
    format_version: Literal[1] = 1
    invocations: tuple[Throughput, ...]


def read_throughput(run: Run) -> Throughput | None:
    """Of all the invocations that were timed, together. None if they finished no trace."""
    parts = _invocations(run)
    total = Throughput(**{name: sum(getattr(part, name) for part in parts) for name in Throughput.model_fields})
    return total if total.traces and total.seconds > 0 else None


@contextmanager
def timed(run: Run) -> Iterator[Callable[[Sequence[Turn]], None]]:
    """Time one invocation, also one that is interrupted. Yields what to call with each new trace's sampled turns."""
    earlier, started = _invocations(run), time.monotonic()
    tokens: list[int] = []
    try:
        yield lambda turns: tokens.append(sum(turn.end - turn.start for turn in turns))
    finally:
        own = Throughput(seconds=time.monotonic() - started, traces=len(tokens), sampled_tokens=sum(tokens))
        with suppress(OSError):  # a full disk has an error of its own on the way, which this must not replace
            write_json(run.path / TIMINGS_FILE, _Timings(invocations=(*earlier, own)).model_dump(), indent=2)


def _invocations(run: Run) -> tuple[Throughput, ...]:
    file = run.path / TIMINGS_FILE
    return read_record(_Timings, file, "timings, and may be deleted").invocations if file.exists() else ()
