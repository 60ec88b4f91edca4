#!/usr/bin/env python
"""Benchmarks. Each times rollprobe beside other ways to do the same work, in one process on one machine."""

import sys
from pathlib import Path

import typer

sys.path[0] = str(Path(__file__).parents[1])

from scripts.benchmarks.rollouts import decode, rollouts

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)
for command in (rollouts, decode):
    app.command()(command)

if __name__ == "__main__":
    app()
