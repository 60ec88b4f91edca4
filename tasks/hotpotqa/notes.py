"""The demo's task: synthetic questions that come with notes, so that the agent must choose whether to search."""

import random

from agents.codec import call_message
from agents.trace import Call, Message
from tasks.hotpotqa.library import Library
from tasks.hotpotqa.questions import Question
from tasks.hotpotqa.synthetic import synthetic_examples, synthetic_questions
from tasks.hotpotqa.task import SYNTHETIC, HotpotQA, HotpotSettings

SYSTEM = "If the notes answer the question, call finish. If they are about something else, call search first."


class NotesSettings(HotpotSettings):
    data: str | None = SYNTHETIC


class WithNotes(HotpotQA):
    """For about half of the questions the notes hold the answer. For the rest they are another question's."""

    Settings = NotesSettings

    def messages(self, instance: Question) -> list[Message]:
        messages: list[Message] = [{"role": "system", "content": SYSTEM}]
        first, second, third = synthetic_examples()
        for example, noted in [(first, first), (second, third), (third, third), (first, second)]:
            messages.append(_ask(example, noted))
            if noted is not example:
                found = Library(example.context).search(example.question).output
                messages.append(call_message(Call(name="search", arguments={"query": example.question})))
                messages.append({"role": "tool", "name": "search", "content": found})
            messages.append(call_message(Call(name="finish", arguments={"answer": example.answer})))
        rng = random.Random(instance.id)
        others = (other for other in synthetic_questions(8, rng.randrange(1, 10**9)) if _work(other) != _work(instance))
        return [*messages, _ask(instance, instance if rng.random() < 0.5 else next(others))]


def _work(question: Question) -> str:
    return question.supporting_facts[0][0]


def _ask(question: Question, noted: Question) -> Message:
    paragraphs = dict(noted.context)
    notes = " ".join(paragraphs[title][0] for title in noted.supporting_titles)
    return {"role": "user", "content": f"Notes: {notes}\nQuestion: {question.question}"}
