"""Finding tasks and label functions by name."""

import importlib
import sys
from collections.abc import Mapping
from inspect import isabstract
from pathlib import Path
from typing import Any

from agents.errors import UserError
from harness.common.records import validated
from tasks.base import Task

BUILT_IN_TASKS = {"hotpotqa": "tasks.hotpotqa:HotpotQA", "swebench-pro": "tasks.swebench_pro:SWEBenchPro"}


def import_object(name: str) -> Any:
    """The object named `module:attribute`. The module may be a file in the current folder."""
    module_name, _, attribute = name.partition(":")
    module_name = module_name.removesuffix(".py")
    if not all(part.isidentifier() for part in (*module_name.split("."), attribute)):
        raise UserError(f"expected module:name, with the module installed or in the current folder; got {name!r}")
    # Last, so that a stray file in the folder cannot stand in for a library.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise UserError(f"cannot import {module_name}: {error}") from error
    if not hasattr(module, attribute):
        raise UserError(f"the module {module_name} ({getattr(module, '__file__', 'no file')}) has no {attribute}")
    return getattr(module, attribute)


def load_task(name: str, settings: Mapping[str, Any]) -> Task:
    """Build a built-in task, or `module:Class`, from its settings."""
    if name not in BUILT_IN_TASKS and ":" not in name:
        raise UserError(f"unknown task {name!r}: choose {', '.join(BUILT_IN_TASKS)}, or your own as module:Class")
    kind = import_object(BUILT_IN_TASKS.get(name, name))
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(f"{name} is not a subclass of tasks.base.Task")
    if isabstract(kind):
        raise UserError(f"{name} does not define {', '.join(sorted(kind.__abstractmethods__))}")
    return kind(validated(kind.Settings, settings, f"settings of the task {name}"))


def task_name(task: Task) -> str:
    """The name under which `load_task` finds this task's class again."""
    kind = type(task)
    for name, target in BUILT_IN_TASKS.items():
        module, attribute = target.split(":")
        if getattr(sys.modules.get(module), attribute, None) is kind:
            return name
    return f"{kind.__module__}:{kind.__qualname__}"
