"""A small task as a user would write one. Its oracle is right on even numbers only, so that labels vary."""

import time
from pathlib import Path

from pydantic import Field

from agents.errors import InfrastructureError
from agents.tools import Tool
from agents.trace import Call, Record, ToolResult
from tasks.base import Environment, Instance, Task

AWKWARD_IDS = ["../../up", "a/b", "A/B", "é" * 300]
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


class Number(Instance):
    n: int


class Doubling(Task):
    class Settings(Record):
        count: int = 4
        sleep: float = 0
        defer: bool = Field(False, json_schema_extra={"affects_results": False})
        log: Path | None = Field(None, json_schema_extra={"affects_results": False})

    def __init__(self, settings=None, broken_tools=(), broken_grades=(), offset=0):
        super().__init__(settings)
        self.broken_tools, self.broken_grades, self.offset = broken_tools, broken_grades, offset
        self.events = []

    def note(self, event):
        self.events.append(event)
        if self.settings.log:
            with self.settings.log.open("a") as log:
                log.write(event + "\n")

    def instances(self):
        ids = (AWKWARD_IDS + [f"n{n}" for n in range(self.settings.count)])[: self.settings.count]
        return [Number(id=id, n=n + self.offset, group=f"g{n // 2}") for n, id in enumerate(ids)]

    def messages(self, instance):
        return [{"role": "user", "content": f"Double {instance.n}."}]

    def open(self, instance):
        def double(n):
            self.note("tool")
            time.sleep(self.settings.sleep)
            if instance.n in self.broken_tools:
                raise InfrastructureError("the sandbox is gone")
            return ToolResult(output=str(2 * n), ok=n >= 0)

        self.note("open")
        tools = [
            Tool("double", "Double a number.", NUMBER, double),
            Tool("finish", "Answer.", NUMBER, lambda n: ToolResult(output="", final=True)),
        ]
        return Environment(tools, close=lambda: self.note("close"))

    def grade(self, instance, submission):
        if instance.n in self.broken_grades:
            raise RuntimeError("the grader crashed")
        return {} if self.settings.defer else {"correct": submission.get("n") == 2 * instance.n, "size": instance.n}

    def oracle(self, instance):
        calls = [("double", -1), ("double", instance.n), ("finish", 2 * instance.n + instance.n % 2)]
        return [Call(name=name, arguments={"n": n}) for name, n in calls]

    def close(self):
        self.note("task closed")


def first_group(stored):
    return stored.group == "g0"
