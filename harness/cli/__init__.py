"""The `rollprobe` command. Each subcommand imports its heavy parts only when it runs."""

import atexit
import gc
import io
import os
import sys

import typer

from harness.cli import claims, guard, probe, replay, report, run, stored
from harness.cli.common import INTERRUPTED, Command

EXIT_SECONDS = 5

app = typer.Typer(
    help="Agent rollouts with residual capture, audited labels and probes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
claim_app = typer.Typer(help="Register causal claims, test them, and read their ledger.", no_args_is_help=True)
app.add_typer(claim_app, name="claim")


def _register(group: typer.Typer, *commands: Command) -> None:
    for command in commands:
        group.command(command.__name__.rstrip("_").replace("_", "-"))(command)


_register(app, run.demo, run.check, run.run, run.capture, run.import_, run.serve, run.recapture)
_register(app, stored.merge, stored.audit, stored.label, stored.grade, stored.export, stored.score)
_register(app, probe.probe, replay.explain, replay.replay, replay.causal, replay.resample)
_register(app, stored.compare, report.report, report.show)
_register(app, guard.assess, guard.refit, guard.guard, guard.memory_study, claims.pairs)
_register(claim_app, claims.register, claims.test, claims.record, claims.ledger)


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
