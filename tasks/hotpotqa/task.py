"""HotpotQA as a task."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, PositiveInt

from agents.codec import call_message
from agents.errors import UserError
from agents.trace import Call, Message, Record, Trace
from tasks.base import Environment, Explained, Explanation, Labels, Submission, Task, final_arguments
from tasks.hotpotqa.library import CLOSED_BOOK_TOOLS, Library, title_key
from tasks.hotpotqa.questions import HUB_DATASET, Question
from tasks.hotpotqa.scoring import contains_answer, score_question
from tasks.hotpotqa.synthetic import synthetic_examples, synthetic_questions
from tasks.hub import hub_rows
from tasks.rows import read_rows, validate_rows

SYNTHETIC = "synthetic"
PROMPTS = files(__package__) / "prompts"


class HotpotSettings(Record):
    data: str | None = Field(None, min_length=1)
    """A file of questions, a folder with a copy of the hub's dataset, "synthetic", or None for the hub."""
    config: Literal["distractor", "fullwiki"] = "distractor"
    split: str = "validation"
    revision: str | None = None
    """Of the hub's dataset: a branch, tag or commit."""
    corpus: Literal["question", "file"] = "question"
    """Whether the tools see the question's own paragraphs or those of all questions."""
    closed_book: bool = False
    examples: bool = True
    """Open with worked examples. Small models make few valid calls without them."""
    synthetic_count: PositiveInt = 1000
    synthetic_seed: int = 0


class HotpotQA(Task[Question]):
    Settings = HotpotSettings
    settings: HotpotSettings
    blocking = False
    controls = ("type", "level")
    main_label = "answer_correct"
    _commit: str | None = None

    def instances(self) -> Sequence[Question]:
        return self._questions

    def pinned(self) -> dict[str, JsonValue]:
        return {"revision": self._commit} if self._commit else {}

    def prepare(self, instances: Sequence[Question]) -> None:
        if self.settings.closed_book:
            return
        if self.settings.data == SYNTHETIC and self.settings.corpus == "file":
            raise UserError("synthetic questions reuse names with other facts, so they need corpus=question")
        if not any(
            question.readable for question in (self._questions if self.settings.corpus == "file" else instances)
        ):
            raise UserError(
                "these questions have no `context` or `paragraphs` to search; to ask them anyway, set closed_book=true"
            )

    def messages(self, instance: Question) -> list[Message]:
        return [*self._opening, _ask(instance)]

    def open(self, instance: Question) -> Environment:
        submit = partial(_submission, instance)
        if self.settings.closed_book:
            return Environment(CLOSED_BOOK_TOOLS, submit, respond=_take_as_answer)
        library = self._whole_library if self.settings.corpus == "file" else Library(instance.readable)
        return Environment(library.tools(), submit, respond=_take_as_answer)

    def grade(self, instance: Question, submission: Submission) -> Labels:
        given: Mapping[str, Any] = submission
        facts = [(title, number) for title, number in given.get("supporting_facts", [])]
        scores = score_question(instance, given.get("answer"), facts)
        answered = instance.answer is not None
        contained = any(contains_answer(given.get("answer", ""), gold) for gold in instance.answers)
        citable = answered and bool(instance.supporting_facts) and not self.settings.closed_book
        labels: Labels = {
            "answer_correct": bool(scores["em"]) if answered else None,
            "f1": scores["f1"] if answered else None,
            "answer_contains": contained if answered else None,
            "answered_in_text": bool(given.get("in_text")) if answered and "answer" in given else None,
            **{key: bool(scores[key]) if citable else None for key in ("sp_em", "joint_em")},
            **{key: scores[key] if citable else None for key in ("sp_f1", "joint_f1")},
        }
        if not answered:
            return labels
        reason = "passed" if scores["em"] else "wrong_answer" if "answer" in given else "no_answer"
        return Explained(labels, Explanation(reason=reason, expected=" | ".join(instance.answers)))

    def oracle(self, instance: Question) -> list[Call]:
        if instance.answer is None:
            raise UserError(f"question {instance.id} has no answer, so it has no oracle")
        if self.settings.closed_book:
            return [Call(name="finish", arguments={"answer": instance.answer})]
        facts: JsonValue = [[title, number] for title, number in instance.supporting_facts]
        return [
            Call(name="search", arguments={"query": instance.question}),
            *(Call(name="read", arguments={"title": title}) for title in instance.supporting_titles),
            Call(name="finish", arguments={"answer": instance.answer, "supporting_facts": facts}),
        ]

    def noop(self, instance: Question) -> list[Call]:
        return [Call(name="finish", arguments={"answer": "noanswer"})]

    def predictions(self, submissions: Mapping[str, Submission]) -> JsonValue:
        answered = {id_: given for id_, given in submissions.items() if "answer" in given}
        return {
            "answer": {id_: given["answer"] for id_, given in answered.items()},
            "sp": {id_: given.get("supporting_facts", []) for id_, given in answered.items()},
        }

    @cached_property
    def _questions(self) -> list[Question]:
        settings, default = self.settings, HotpotSettings()
        if settings.data != SYNTHETIC and (settings.data is None or Path(settings.data).is_dir()):
            dataset = settings.data or HUB_DATASET
            rows, self._commit = hub_rows(dataset, settings.config, settings.split, settings.revision)
            return validate_rows(f"{dataset} ({settings.config}, {settings.split})", rows, Question)
        if (settings.config, settings.split, settings.revision) != (default.config, default.split, None):
            raise UserError(f"config, split and revision are for the hub's dataset, and {settings.data} has no parts")
        if settings.data == SYNTHETIC:
            return synthetic_questions(settings.synthetic_count, settings.synthetic_seed)
        return read_rows(settings.data, Question)

    @cached_property
    def _whole_library(self) -> Library:
        return Library(paragraph for question in self._questions for paragraph in question.readable)

    @cached_property
    def _opening(self) -> list[Message]:
        """The system prompt and the worked examples, whose results come from the real tools."""
        system = PROMPTS / ("closed_book.txt" if self.settings.closed_book else "open_book.txt")
        messages: list[Message] = [{"role": "system", "content": system.read_text("utf-8").strip()}]
        for example in self._examples() if self.settings.examples else ():
            messages.append(_ask(example))
            if not self.settings.closed_book:
                messages.append(call_message(Call(name="search", arguments={"query": example.question})))
                found = Library(example.context).search(example.question)
                messages.append({"role": "tool", "name": "search", "content": found.output})
            messages.append(call_message(Call(name="finish", arguments={"answer": example.answer})))
        return messages

    def _examples(self) -> list[Question]:
        if self.settings.data == SYNTHETIC:
            return synthetic_examples()
        lines = (PROMPTS / "examples.jsonl").read_text("utf-8").splitlines()
        return [Question.model_validate_json(line) for line in lines]


def _ask(question: Question) -> Message:
    return {"role": "user", "content": f"Question: {question.question}"}


def _take_as_answer(reply: str) -> None:
    """The user says no more, which ends the trace."""


def _submission(question: Question, trace: Trace) -> Submission:
    """The arguments of `finish`, with cited titles spelled as in the data, just as `read` would take them."""
    given: dict[str, Any] = dict(final_arguments(trace)) or _refused_answer(trace)
    if "reply" in given:
        return {"answer": given["reply"], "in_text": True}
    titles = [title for title, _ in question.readable]
    spelling = {title_key(title): title for title in titles} | {title: title for title in titles}
    if facts := given.get("supporting_facts"):
        given["supporting_facts"] = [
            [spelling.get(name) or spelling.get(title_key(name), name), n] for name, n in facts
        ]
    return given


def _refused_answer(trace: Trace) -> Submission:
    """If the trace ended on a `finish` with a sound answer and other arguments that were not, that answer."""
    call = trace.turns[-1].refused if trace.turns else None
    answer = call.arguments.get("answer") if call and call.name == "finish" else None
    return {"answer": answer} if isinstance(answer, str) else {}
