"""What commands share: flags made from a settings record, `--config`, `--json`, progress and error messages."""

import inspect
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from agents.errors import InfrastructureError, UserError
from harness.cli.progress import progress, say
from harness.common.records import bare_type, validated
from harness.common.secrets import redacted
from tasks.rows import read_toml

Command = Callable[..., None]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]
VerboseFlag = Annotated[bool, typer.Option("--verbose", help="Print everything, with the full tables.")]
ConfigOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Settings in TOML. Flags win over it.")]
RunArgument = Annotated[Path, typer.Argument(help="A run's folder.")]
OutOption = Annotated[Path, typer.Option(metavar="RUN", help="The run's folder: new, empty, or one to resume.")]
INTERRUPTED = 130


class Output(NamedTuple):
    """What a command prints, where that is not one record."""

    json: Any
    text: str


def command(
    counting: str = "",
    failed: Callable[[Any], object] = lambda result: False,
    resumes: str | None = None,
    verbose: bool = False,
) -> Callable[[Callable], Command]:
    """Make a command of a function that returns what is to be printed. It exits 1 if that has `failed`.

    It gets `--json`, and with `verbose` that flag. A parameter `settings` becomes flags, and with `counting` a
    parameter `progress` is a bar.
    """

    def decorate(function: Callable[..., BaseModel | Output]) -> Command:
        @wraps(function)
        def printing(as_json: bool, in_full: bool = False, **arguments: Any) -> None:
            with progress(counting) if counting else nullcontext() as update:
                result = function(**arguments, **({"progress": update} if counting else {}))
            print_result(result, as_json, in_full)
            if failed(result):
                raise typer.Exit(1)

        flags = {"as_json": JsonFlag} | ({"in_full": VerboseFlag} if verbose else {})
        _replace_parameter(printing, "progress", flags, default=False)
        record = printing.__annotations__.get("settings")
        return reporting_errors(with_settings(record, resumes)(printing) if record else printing)

    return decorate


def has_errors(summary: Any) -> bool:
    return bool(summary.errors)


def _replace_parameter(function: Any, name: str, added: dict[str, Any], default: object) -> None:
    """In the signature, which is what Typer reads."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [p.replace(kind=keyword) for p in inspect.signature(function).parameters.values() if p.name != name]
    parameters += [inspect.Parameter(new, keyword, default=default, annotation=flag) for new, flag in added.items()]
    function.__signature__ = inspect.Signature(parameters)
    function.__annotations__ = {p.name: p.annotation for p in parameters}


def with_settings(record: type[BaseModel], resumes: str | None = None) -> Callable[[Command], Command]:
    """Turn a command's `settings` parameter into `--config` and one flag per field of `record`.

    A field's description is its help. A tuple is given as `a,b`, a dict as repeated `KEY=VALUE`. `resumes` is the
    run inside `--out`, or ".", that gives the settings which the user does not.
    """

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(config: Path | None, **arguments: Any) -> None:
            values = read_toml(config) if config else {}
            for name in record.model_fields:
                if (flag := arguments.pop(name)) is not None:
                    values[name] = _merge_pairs(flag, values.get(name)) if isinstance(flag, list) else flag
            if resumes is not None:
                from harness.runs.resuming import with_recorded
                from harness.runs.store import Run

                values = with_recorded(record, values, Run(arguments["out"] / resumes))
            command(settings=validated(record, values, "settings"), **arguments)

        flags = {"config": ConfigOption} | {name: _flag(name, field) for name, field in record.model_fields.items()}
        _replace_parameter(with_flags, "settings", flags, default=None)
        return with_flags

    return decorate


def _flag(name: str, field: FieldInfo) -> Any:
    # Flags stay text and default to None: the record alone converts, checks and fills in defaults.
    kind, text = bare_type(field.annotation), field.description or ""
    default = None if field.is_required() else field.get_default()
    if default is not False and default not in (None, (), {}):
        text += f" Default: {', '.join(map(str, default)) if isinstance(default, tuple | list) else default}."
    if kind is bool:
        return Annotated[bool | None, typer.Option(help=text)]
    if get_origin(kind) is dict:
        return Annotated[list[str] | None, typer.Option(help=text, metavar="KEY=VALUE")]
    if get_origin(kind) is Literal or (isinstance(kind, type) and issubclass(kind, Enum)):
        text = f"{text} One of: {', '.join(map(str, get_args(kind) or kind))}."
    metavar = "A,B" if get_origin(kind) in (tuple, list) else {int: "N", float: "X"}.get(kind, "TEXT")
    return Annotated[str | None, typer.Option(f"--{name.replace('_', '-')}", help=text.strip(), metavar=metavar)]


def _merge_pairs(flag: list[str], configured: Any) -> dict[str, Any]:
    if malformed := [pair for pair in flag if "=" not in pair]:
        raise UserError(f"expected KEY=VALUE, got {malformed[0]!r}")
    return (configured if isinstance(configured, dict) else {}) | dict(pair.split("=", 1) for pair in flag)


def printable(text: str) -> str:
    """Text from a model or a dataset, with anything a terminal would act on escaped."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def print_result(result: BaseModel | Output, as_json: bool, in_full: bool = False) -> None:
    """Print on stdout, as JSON or as text. A record's text is its own `str`, and in full its `verbose`."""
    if isinstance(result, Output):
        say(json.dumps(result.json, indent=2) if as_json else printable(result.text), sys.stdout)
    elif as_json:
        say(result.model_dump_json(indent=2, ensure_ascii=True), sys.stdout)
    else:
        say(printable(str(getattr(result, "verbose", result) if in_full else result)), sys.stdout)


def reporting_errors(command: Command) -> Command:
    """End with one message and no traceback: exit 2 for bad input, 1 for a failed machine, 130 when interrupted."""

    @wraps(command)
    def guarded(**arguments: Any) -> None:
        from harness.common.concurrency import on_interrupt
        from probing.errors import Refusal

        try:
            with on_interrupt():
                return command(**arguments)
        except (UserError, Refusal, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
            message, code = f"error: {error}", 2
        except (InfrastructureError, OSError) as error:
            message, code = f"error: {error}", 1
        except MemoryError:
            message, code = "error: out of memory", 1
        except SystemExit as error:
            message, code = f"error: the task's own code called sys.exit({error.code!r}) before the work was done", 1
        except KeyboardInterrupt:
            message, code = "Interrupted. What was stored is kept.", INTERRUPTED
        say(printable(redacted(message)), sys.stderr)
        raise typer.Exit(code)

    return guarded
