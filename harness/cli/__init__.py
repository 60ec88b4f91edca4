"""The `rollprobe` command. Each subcommand imports its heavy parts only when it runs."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterable
from typing import Any

import typer
from typer.core import TyperGroup

from harness.cli import claims, guard, probe, replay, report, run, stored
from harness.cli.common import INTERRUPTED, Command

EXIT_SECONDS = 5

JOBS = {
    "Start here": (run.demo, run.check),
    "Make a run": (run.run, run.capture, run.import_, run.serve, run.recapture, stored.merge),
    "Check and label it": (report.show, stored.audit, stored.label, stored.grade, stored.score),
    "Find a direction": (probe.probe, replay.explain, replay.resample),
    "Test whether it is a lever": (replay.replay, replay.causal, stored.compare),
    "Use a probe as a guard": (guard.guard, guard.assess, guard.refit),
    "Share the results": (report.report, stored.export),
    "Claims and the memory study": (claims.pairs, guard.memory_study),
}


class CommandsByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job in JOBS:
            own = {name: each for name, each in self.commands.items() if getattr(each, "rich_help_panel", None) == job}
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), each.get_short_help_str(120)) for name, each in own.items()])


def _register(group: typer.Typer, commands: Iterable[Command], job: str | None = None) -> None:
    for command in commands:
        group.command(command.__name__.rstrip("_").replace("_", "-"), rich_help_panel=job)(command)


app = typer.Typer(
    cls=CommandsByJob,
    help="Agent rollouts with residual capture, audited labels and probes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for job, commands in JOBS.items():
    _register(app, commands, job)
claim_app = typer.Typer(help="Register causal claims, test them, and read their ledger.", no_args_is_help=True)
_register(claim_app, (claims.register, claims.test, claims.record, claims.ledger))
app.add_typer(claim_app, name="claim", rich_help_panel=list(JOBS)[-1])


def _leave_uncollected() -> None:
    gc.freeze()
    # As the process ends, Triton's bindings would list their objects as leaks.
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    # torch and transformers make many lasting objects. Searching them for cycles, again and again while they
    # load and once more at exit, would take two fifths of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(_leave_uncollected)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name from a user's file may not fit the locale.
    try:
        app()
    except SystemExit as end:
        if end.code == INTERRUPTED:
            from harness.common.concurrency import daemon_timer

            # Python would wait for ever for a thread pool of a hung tool's own.
            daemon_timer(EXIT_SECONDS, os._exit, INTERRUPTED).start()
        raise
