"""What a benchmark must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from pydantic import JsonValue

from agents.errors import UserError
from agents.tools import Respond, Tool
from agents.trace import Call, Message, Record, Trace

Labels = dict[str, bool | float | None]
"""None is a label that is undefined for the trace."""

Submission = dict[str, JsonValue]
"""What an attempt leaves to be graded, such as an answer or a patch. It is stored with the trace."""


class Explanation(Record):
    """Why a grader gave its labels."""

    reason: str
    """A short name, such as `tests_failed`."""
    failing_tests: tuple[str, ...] = ()
    log: str = ""
    expected: str | None = None
    """The answer that would have been right."""


class Explained(Labels):
    """Labels that `grade` can return with their explanation, which is then stored with them."""

    def __init__(self, labels: Labels, explanation: Explanation) -> None:
        super().__init__(labels)
        self.explanation = explanation


class Instance(Record):
    id: str
    group: str | None = None
    """What instances have in common besides the label, such as their repository."""


def final_arguments(trace: Trace) -> Submission:
    """The arguments of the call that ended the trace; `reply`, if it ended on a reply to the user; or else nothing."""
    if trace.turns and (last := trace.turns[-1]).to_user:
        return {"reply": last.content} | ({"truncated": True} if last.truncated else {})
    final = (action for turn in trace.turns for action in turn.actions if action.result and action.result.final)
    return next((action.call.arguments for action in final), {})


@dataclass(frozen=True)
class Environment:
    """The live side of one attempt. `close` is called however the attempt ends."""

    tools: Sequence[Tool] = ()
    submit: Callable[[Trace], Submission] = final_arguments
    close: Callable[[], None] = lambda: None
    respond: Respond | None = None
    """The user, who gets each reply with text and no call. Without one, such a reply is invalid if there are tools."""


class Task[InstanceT: Instance](ABC):
    """A benchmark. It is built from its `Settings` alone, so a stored run can build it again."""

    Settings: ClassVar[type[Record]] = Record
    blocking: ClassVar[bool] = True
    """Whether opening, tools and grading wait on anything. If so they run in threads while other traces decode."""
    controls: ClassVar[tuple[str, ...]] = ()
    """Fields of an instance that may predict a label by themselves. A probe must add to them to be a `signal`."""
    main_label: ClassVar[str | None] = None
    """The label that is true of a success. By default, the first of `grade`'s that is true or false."""

    def __init__(self, settings: Record | None = None) -> None:
        self.settings = settings or self.Settings()

    @abstractmethod
    def instances(self) -> Sequence[InstanceT]: ...

    @abstractmethod
    def messages(self, instance: InstanceT) -> list[Message]:
        """The opening of the conversation."""

    @abstractmethod
    def open(self, instance: InstanceT) -> Environment: ...

    @abstractmethod
    def grade(self, instance: InstanceT, submission: Submission) -> Labels: ...

    def pinned(self) -> dict[str, JsonValue]:
        """Settings that give the same instances later, such as a dataset's commit. A run records and reuses them."""
        return {}

    def prepare(self, instances: Sequence[InstanceT]) -> None:
        """Check, before the model loads, that these instances can run."""

    def needs(self, instances: Sequence[InstanceT]) -> dict[str, str]:
        """What `rollprobe check` should say of this machine after `prepare`, by topic."""
        return {}

    def close(self) -> None:
        """Release what `prepare` took, however the run ends."""

    def oracle(self, instance: InstanceT) -> list[Call]:
        """Calls that solve the instance, one a turn."""
        raise UserError(f"{type(self).__name__} has no oracle agent")

    def noop(self, instance: InstanceT) -> list[Call]:
        """Calls that give up at once."""
        return [Call(name="finish", arguments={})]

    def predictions(self, submissions: Mapping[str, Submission]) -> JsonValue:
        """The benchmark's own predictions file, from one submission per instance id."""
        return dict(submissions)
