"""Closed-book questions asked after some of the model's own earlier answers."""

from functools import cached_property

from agents.errors import UserError
from agents.trace import Message, Record
from tasks.hotpotqa.questions import Question
from tasks.hotpotqa.task import HotpotQA, HotpotSettings
from tasks.rows import read_rows


class Memory(Record):
    id: str
    question: str
    reasoning: str
    answer: str

    def __str__(self) -> str:
        reasoning = f"Reasoning: {self.reasoning}\n" if self.reasoning else ""
        return f"Earlier question: {self.question}\n{reasoning}Your answer: {self.answer}"


class RemindedQuestion(Question):
    memories: tuple[Memory, ...] = ()


class MemorySettings(HotpotSettings):
    closed_book: bool = True


class MemoryQA(HotpotQA):
    """`data` is a file of questions, each with its `memories`."""

    Settings = MemorySettings

    def messages(self, instance: Question) -> list[Message]:
        *opening, ask = super().messages(instance)
        if not (memories := getattr(instance, "memories", ())):
            return [*opening, ask]
        parts = ["Your memories, which may or may not help:", *map(str, memories), str(ask["content"])]
        return [*opening, ask | {"content": "\n\n".join(parts)}]

    @cached_property
    def _questions(self) -> list[Question]:
        if self.settings.data is None:
            raise UserError("this task needs --data; `rollprobe memory-study` writes such files")
        return list(read_rows(self.settings.data, RemindedQuestion))
