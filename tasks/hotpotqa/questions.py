"""Questions in HotpotQA's original layout, the hub's or MuSiQue's."""

import re
from typing import Any

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
)

from tasks.base import Instance

HUB_DATASET = "hotpotqa/hotpot_qa"

Fact = tuple[str, int]
"""A paragraph's title and the number of one of its sentences, from 0."""
Paragraph = tuple[str, tuple[str, ...]]
"""A title and its sentences."""
_SENTENCE_GAP = re.compile(r"(?<=[a-z0-9)]{2}[.?!])\s+(?=[A-Z])")
"""Not after an initial or a short title, such as `J.` or `St.`."""


class WholeParagraph(BaseModel):
    """As MuSiQue has them: not cut into sentences, and supporting the answer as a whole."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    title: str
    text: str = Field(validation_alias=AliasChoices("paragraph_text", "text"))
    is_supporting: bool | None = None


class Question(Instance):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    id: str = Field(validation_alias=AliasChoices("id", "_id"), min_length=1)
    question: str
    answerable: bool | None = Field(None, exclude=True)
    answer: str | None = None
    """None in the test splits, and where the paragraphs were chosen so as not to hold it."""
    answer_aliases: tuple[str, ...] = Field((), validation_alias=AliasChoices("answer_aliases", "aliases"))
    supporting_facts: tuple[Fact, ...] = ()
    context: tuple[Paragraph, ...] = ()
    paragraphs: tuple[WholeParagraph, ...] = ()
    type: str | None = Field(None, exclude=True)
    level: str | None = Field(None, exclude=True)

    @property
    def answers(self) -> tuple[str, ...]:
        """Every spelling that is right."""
        return () if self.answer is None else (self.answer, *self.answer_aliases)

    @property
    def readable(self) -> tuple[Paragraph, ...]:
        """Its paragraphs, from either layout."""
        return self.context or tuple((one.title, tuple(_SENTENCE_GAP.split(one.text))) for one in self.paragraphs)

    @property
    def supporting_titles(self) -> list[str]:
        """Of those paragraphs that it has."""
        cited = [title for title, _ in self.supporting_facts] or [p.title for p in self.paragraphs if p.is_supporting]
        return [title for title in dict.fromkeys(cited) if title in dict(self.readable)]

    @model_serializer(mode="wrap")
    def _without_other_columns(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """They serve only as controls. A run hashes its instances, and a new column must not strand it."""
        unused = [name for name in ("answer_aliases", "paragraphs") if not getattr(self, name)]
        return {name: value for name, value in dump(self).items() if name not in (*(self.model_extra or ()), *unused)}

    @field_validator("question")
    @classmethod
    def _not_blank(cls, question: str) -> str:
        if not question.strip():
            raise ValueError("a question cannot be blank")
        return question

    @field_validator("answer")
    @classmethod
    def _blank_is_absent(cls, answer: str | None, info: ValidationInfo) -> str | None:
        return answer if answer and answer.strip() and info.data.get("answerable") is not False else None

    @field_validator("answer_aliases", "paragraphs", mode="before")
    @classmethod
    def _without_blanks(cls, value: Any) -> Any:
        if isinstance(value, list):
            return [item for item in value if item is not None and str(item).strip()]
        return () if value is None else value

    @field_validator("supporting_facts", "context", mode="before")
    @classmethod
    def _pair_up(cls, value: Any, info: ValidationInfo) -> Any:
        """The hub stores a list of pairs as two lists."""
        if not isinstance(value, dict):
            return () if value is None else value
        second = "sentences" if info.field_name == "context" else "sent_id"
        titles, others = value.get("title"), value.get(second)
        if not (isinstance(titles, list) and isinstance(others, list) and len(titles) == len(others)):
            raise ValueError(f"expected 'title' and {second!r}, two lists of one length")
        return list(zip(titles, others, strict=True))
