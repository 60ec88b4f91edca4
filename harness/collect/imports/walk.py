"""From files and folders to conversations, with an account of all that gave none."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from agents.errors import UserError, describe
from agents.normal_form import Json
from harness.collect.fields import Fields
from harness.collect.imports import harbor
from harness.collect.imports.conversations import FIELDS, Conversation
from harness.collect.imports.files import SUFFIXES, rows_of
from harness.collect.imports.formats import conversation_of, is_trace, no_trace


class Found(NamedTuple):
    conversation: Conversation
    row: Json


class Walk:
    """`columns` are those of `--column`, and `tools` are for the traces that have none. No file is read twice."""

    def __init__(
        self, columns: Mapping[str, str] | None = None, tools: Sequence[Json] = (), ignored: Iterable[Path] = ()
    ) -> None:
        self.fields, self._tools = Fields(FIELDS, columns or {}), list(tools)
        self._seen = {path.resolve() for path in ignored}
        self.passed_over: dict[str, str] = {}
        """Why each file holds no trace."""
        self.unusable: dict[str, str] = {}
        """What is wrong with each trace, or each file that may hold some."""

    def through(self, source: Path) -> Iterator[Found]:
        if not source.exists():
            raise UserError(f"there is no {source}")
        files = sorted(path for path in source.rglob("*") if path.is_file()) if source.is_dir() else [source]
        files = [file for file in files if file.resolve() not in self._seen]
        self._seen.update(file.resolve() for file in files)
        in_trials = defaultdict[Path, list[Path]](list)
        is_trial = cache(harbor.is_trial)
        for file in files:
            parts = file.relative_to(source).parts
            if hidden := next((depth for depth, part in enumerate(parts, 1) if part.startswith(".")), 0):
                self.passed_over[str(source.joinpath(*parts[:hidden]))] = "hidden"
            elif trial := next(filter(is_trial, _possible_trials(file, source)), None):
                in_trials[trial].append(file)
            elif file != source and file.suffix.lower() not in SUFFIXES:
                self.passed_over[str(file)] = "its name is not that of JSON, a table or a log of Inspect"
            else:
                yield from self._file(file, self.unusable)
        for trial, own in in_trials.items():
            try:
                yield self._trial(trial, own)
            except UserError as error:
                self.unusable[str(trial)] = str(error)

    def _trial(self, trial: Path, files: list[Path]) -> Found:
        """Its one trace, which several of its files may hold."""
        problems: dict[str, str] = {}
        found = [(file, one) for file in harbor.candidates(trial, files) for one in self._file(file, problems)]
        file, best = max(found, key=lambda pair: harbor.is_agents_own(pair[1].conversation), default=(None, None))
        others = (other for other in files if other not in (file, trial / harbor.RESULT))
        self.passed_over |= dict.fromkeys(map(str, others), "not the trajectory of its Harbor trial")
        if not best:
            raise UserError(
                "this Harbor trial has no trajectory" + "".join(f"; {s}: {p}" for s, p in islice(problems.items(), 1))
            )
        return best._replace(conversation=harbor.in_trial(best.conversation, trial))

    def _file(self, file: Path, unusable: dict[str, str]) -> Iterator[Found]:
        # Agents keep their predictions, settings and results beside their traces.
        others: dict[str, str] = {}
        has_traces = False
        try:
            for place, given in rows_of(file):
                source = f"{file}, {place}" if place else str(file)
                try:
                    if isinstance(given, UserError):
                        raise given
                    if not is_trace(row := self.fields.renamed(given)):
                        others[source] = str(no_trace(row))
                        continue
                    has_traces = True
                    one = conversation_of(row, self._tools, is_mini=file.name.endswith(".traj.json"))
                except (UserError, TypeError, AttributeError, LookupError, RecursionError) as error:
                    # A reader can meet any JSON where its format has a list or an object.
                    unusable[source] = describe(error)
                    continue
                name = "" if place else file.stem.removesuffix(".traj")
                yield Found(replace(one, source=source, id=one.id or name), row)
        except UserError as error:
            unusable[str(file)] = str(error).removeprefix(f"{file}").lstrip(",: ")
        if has_traces:
            unusable.update(others)
        elif others or str(file) not in unusable:
            self.passed_over[str(file)] = next(iter(others.values()), "it has no rows that can be read")


def _possible_trials(file: Path, source: Path) -> Iterator[Path]:
    """Outermost first. A trial outside the source counts only for a file of its agent."""
    yield from (source / folder for folder in reversed(file.relative_to(source).parents))
    if file.parent.name == harbor.AGENT:
        yield file.parents[1]
