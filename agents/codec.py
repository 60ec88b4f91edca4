"""Messages to token ids, append-only: what the model wrote is never rendered or encoded again."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Self

from agents import plain_chat
from agents.errors import UserError
from agents.parser import Reply, parse_reply
from agents.settings import ChatSettings
from agents.syntax import THINK_CLOSE, THINK_OPEN, Outline, outline_reply
from agents.template import ASSISTANT, PLACEHOLDER, USER, ChatTemplate, call_message as call_message
from agents.tools import Schema
from agents.trace import Call, Message
from agents.vocabulary import Vocabulary, added_start

_CLOSE_REASONING = f"\n{THINK_CLOSE}\n\n"


class ChatCodec:
    """A model's chat template and tokenizer. `scaffold` is that of `ChatSettings`."""

    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any] | None = None, scaffold: int = 2) -> None:
        self.tokenizer, self._options, self.scaffold = tokenizer, dict(template_options or {}), scaffold
        self.template = template = ChatTemplate(tokenizer, self._options, first_scaffold=scaffold == 1)
        self.vocabulary = vocabulary = _vocabulary(tokenizer, len(tokenizer), template.text)
        self.call_format = template.call_format
        self._start_ids = [] if tokenizer.chat_template or scaffold == 1 else added_start(tokenizer)

        self.opens_thinking = template.prompt.rstrip().endswith(THINK_OPEN)
        """Whether each reply starts inside a reasoning block."""
        self.may_think = not template.prompt.rstrip().endswith(THINK_CLOSE)
        self.knows_thinking = THINK_OPEN in template.text
        self.can_think = self.may_think and self.knows_thinking
        """Whether the template knows reasoning and leaves it open to the model."""

        end = vocabulary.first_control(template.after_reply([USER])) or tokenizer.eos_token
        if end is None:
            raise UserError("the tokenizer has no token that ends a reply: set its eos_token")
        self._end: str = end
        self.end_id: int = tokenizer.convert_tokens_to_ids(end)
        own_ends = (*self.call_format.ends, vocabulary.first_control(template.after_reply([], prompt=False)))
        self._turn_ends = {self.end_id, *(vocabulary.controls[one] for one in own_ends if one in vocabulary.controls)}
        other_ends = (tokenizer.eos_token_id, vocabulary.controls.get("<|endoftext|>"))
        self.stop_ids = frozenset({*self._turn_ends, *(token for token in other_ends if token is not None)})

    @classmethod
    def of(cls, tokenizer: Any, settings: ChatSettings) -> Self:
        return cls(tokenizer, settings.template_options, settings.scaffold)

    def with_thinking(self, thinking: bool | None) -> "ChatCodec":
        """The same template with this `enable_thinking`. None is its own default."""
        others = {name: value for name, value in self._options.items() if name != "enable_thinking"}
        chosen = {} if thinking is None else {"enable_thinking": thinking}
        return ChatCodec(self.tokenizer, others | chosen, self.scaffold)

    def opening(self, messages: Sequence[Message], tools: Sequence[Schema] = ()) -> list[int]:
        """The first prompt, up to where the reply starts."""
        if not messages:
            raise UserError("a conversation needs at least one message")
        text = self.template.opening(self._quoted(messages), self.vocabulary.quote(tools))
        return self._start_ids + self.vocabulary.encode(text)

    def through_last_reply(self, opening: Sequence[int]) -> list[int]:
        """A prompt whose last message is a reply, up to that reply's last token that is not white space."""
        ids = list(opening)
        if not (ends := [index for index, token in enumerate(ids) if token in self._turn_ends]):
            raise UserError("the model's chat template does not show where a reply ends")
        del ids[ends[-1] :]
        while self.decode(ids[-1:]).isspace():
            ids.pop()
        return ids

    def continuation(self, messages: Sequence[Message], last_token: int, *, in_thinking: bool = False) -> list[int]:
        """What follows a reply that ended in `last_token`: the rest of its turn, `messages`, and the next prompt.

        `in_thinking` says that the reply was cut inside its reasoning, which is then closed.
        """
        text = self.template.after_reply(self.template.adapted(self._quoted(messages)))
        if last_token in self._turn_ends and self.vocabulary.first_control(text) == self._end:
            # Encoded with the end token in place, since tokenizers treat the start of a text differently.
            return self.vocabulary.encode(text[text.index(self._end) :])[1:]
        return self.vocabulary.encode(_CLOSE_REASONING * in_thinking + text)

    def forced_reply(self, *calls: Call) -> list[int]:
        """A whole reply that makes `calls` without reasoning, as the template writes it."""
        lead, written = self.written(*calls)
        return [*self.vocabulary.encode(lead + written), self.end_id]

    def written(self, *calls: Call) -> tuple[str, str]:
        """What the template writes in the place of reasoning, and the calls. Both are text for `Vocabulary.encode`."""
        template, (opener, *others) = self.template, self.call_format.markers
        text = template.render([USER, *template.adapted(self._quoted([call_message(*calls)]))], prompt=False)
        is_continued = text.startswith(template.prompt)
        start = text.index(opener, len(template.prompt) if is_continued else text.index("?"))
        lead = text[len(template.prompt) : start] if is_continued else ""
        if self.opens_thinking and THINK_CLOSE not in lead:
            lead = _CLOSE_REASONING
        stop = text.rindex(others[0]) + len(others[0]) if opener.startswith("<") else text.rindex(self._end)
        return lead, text[start:stop]

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(ids)

    def reply_text(self, ids: Sequence[int]) -> str:
        """A reply without its stop token."""
        return self.decode(ids if self.is_cut(ids) else ids[:-1])

    def is_cut(self, reply: Sequence[int]) -> bool:
        return not reply or reply[-1] not in self.stop_ids

    def outline(self, text: str, truncated: bool = False) -> Outline:
        return outline_reply(text, in_thinking=self.opens_thinking, truncated=truncated, call_format=self.call_format)

    def parse(self, reply: Sequence[int], tools: Sequence[Schema]) -> Reply:
        text, cut = self.reply_text(reply), self.is_cut(reply)
        return parse_reply(text, tools, in_thinking=self.opens_thinking, truncated=cut, call_format=self.call_format)

    def check_can_act(self) -> None:
        """Refuse to sample a model whose replies come in channels, as gpt-oss's do: each would end at its first."""
        text = self.template.render([USER, ASSISTANT], prompt=False)
        lead = (
            text[len(self.template.prompt) : text.index(PLACEHOLDER)] if text.startswith(self.template.prompt) else ""
        )
        if (marker := self.vocabulary.first_control(lead)) not in (None, THINK_OPEN, THINK_CLOSE):
            raise UserError(f"this model's replies are framed in {marker}, which rollprobe cannot read; it can capture")

    def _quoted(self, messages: Sequence[Message]) -> plain_chat.Messages:
        return self.vocabulary.quote(plain_chat.with_text_content(list(messages)))


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Any, _size: int, template: str) -> Vocabulary:
    """It takes a copy of the tokenizer to make, and codecs that differ in their options can share one."""
    return Vocabulary(tokenizer, template)
