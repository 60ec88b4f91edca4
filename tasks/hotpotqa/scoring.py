"""The official metrics."""

import re
import string
from collections import Counter
from collections.abc import Collection
from logging import getLogger
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from agents.errors import UserError
from tasks.hotpotqa.library import title_key
from tasks.hotpotqa.questions import Fact, Question
from tasks.rows import read_document, read_rows

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")
_ALL_OR_NOTHING = {"yes", "no", "noanswer"}


class Score(NamedTuple):
    em: float = 0.0
    prec: float = 0.0
    recall: float = 0.0

    @property
    def f1(self) -> float:
        return 2 * self.prec * self.recall / (self.prec + self.recall) if self.prec + self.recall else 0.0


class Predictions(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    answer: dict[str, str]
    sp: dict[str, list[Fact]] = {}


def normalise(answer: str) -> list[str]:
    return _ARTICLE.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


def contains_answer(given: str, gold: str) -> bool:
    """Whether the gold answer occurs in `given` as whole words, both normalised. A yes or no must come first."""
    words, wanted = normalise(given), normalise(gold)
    if wanted in (["yes"], ["no"]):
        return words[:1] == wanted
    return f" {' '.join(wanted)} " in f" {' '.join(words)} " if wanted else bool(given) and not words


def _overlap(predicted: Counter, gold: Counter, exact: bool) -> Score:
    shared = (predicted & gold).total()
    return Score(float(exact), shared / max(predicted.total(), 1), shared / max(gold.total(), 1))


def _score_answer(predicted: str, gold: str) -> Score:
    ours, theirs = normalise(predicted), normalise(gold)
    if ours != theirs and {" ".join(ours), " ".join(theirs)} & _ALL_OR_NOTHING:
        return Score()
    return _overlap(Counter(ours), Counter(theirs), ours == theirs)


def _score_facts(predicted: Collection[Fact], gold: Collection[Fact]) -> Score:
    return _overlap(Counter(set(predicted)), Counter(set(gold)), set(predicted) == set(gold))


def score_question(question: Question, answer: str | None, facts: Collection[Fact] | None) -> dict[str, float]:
    """The official scorer's twelve figures for one question. A prediction that is None scores 0.

    HotpotQA has no aliases. Where a question has some, the best match counts, as in MuSiQue's scorer.
    """
    matches = [] if answer is None else [_score_answer(answer, gold) for gold in question.answers or [""]]
    said = max(matches, key=lambda score: (score.em, score.f1), default=Score())
    cited = Score() if facts is None else _score_facts(facts, question.supporting_facts)
    joint = Score(*(first * second for first, second in zip(said, cited, strict=True)))
    return {
        prefix + metric: getattr(score, metric)
        for prefix, score in {"": said, "sp_": cited, "joint_": joint}.items()
        for metric in ("em", "f1", "prec", "recall")
    }


def _misspelt(question: Question, cited: Collection[Fact]) -> list[str]:
    titles = {title for title, _ in question.supporting_facts}
    return [title for title, _ in cited if title not in titles and title_key(title) in map(title_key, titles)]


def score_predictions(data: str | Path, predictions: str | Path) -> dict[str, float]:
    """Score a predictions file as the official scorer does: the mean over every question in the file `data`.

    Where `data` lacks supporting facts, only the answer's figures are given: citing nothing would match them exactly.
    """
    questions = read_rows(data, Question)
    if unanswered := [question.id for question in questions if question.answer is None]:
        raise UserError(f"{data} cannot be scored: {len(unanswered)} questions have no answer, such as {unanswered[0]}")
    given = read_document(predictions, Predictions)
    if given.answer and not any(question.id in given.answer for question in questions):
        raise UserError(f"no id in {predictions} is that of a question in {data}")
    scores = [score_question(row, given.answer.get(row.id), given.sp.get(row.id)) for row in questions]
    keys, warn = list(scores[0]), getLogger(__name__).warning
    if absent := sum(row.id not in given.answer for row in questions):
        warn("%d of the %d questions in %s have no predicted answer, and score 0", absent, len(questions), data)
    if misspelt := [title for row in questions for title in _misspelt(row, given.sp.get(row.id, ()))]:
        warn(
            "%d cited titles, such as %r, differ from the data's only in letter case, spaces or entities. "
            "The official scorer counts them as wrong, and so does this one",
            len(misspelt),
            misspelt[0],
        )
    if bare := sum(not row.supporting_facts for row in questions):
        warn("%d questions in %s have no supporting facts, so only answers are scored", bare, data)
        keys = [key for key in keys if not key.startswith(("sp_", "joint_"))]
    return {key: sum(score[key] for score in scores) / len(scores) for key in keys}
