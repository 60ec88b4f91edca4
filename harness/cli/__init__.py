"""The `rollprobe` command. Each subcommand imports its heavy parts only when it runs."""

import atexit
import gc

import typer

from harness.cli import claims, cluster, guard, imports, replay, report
from harness.cli.common import reporting_errors
from harness.cli.probe import probe
from harness.cli.run import capture, demo, run
from harness.cli.stored import audit, export, grade, label, score

app = typer.Typer(
    help="Agent rollouts with residual capture, audited labels and probes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, run, capture, audit, label, grade, export, score, probe):
    app.command()(reporting_errors(command))
for module in (replay, guard, claims, report, imports, cluster):
    app.add_typer(module.app)


def main() -> None:
    # torch and transformers make many lasting objects. Searching them for cycles, again and again while they
    # load and once more at exit, would take two fifths of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    app()
