"""Messages to token ids, append-only: what the model wrote is never rendered or encoded again."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from agents import plain_chat
from agents.errors import UserError
from agents.settings import AgentSettings
from agents.syntax import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, outline_reply
from agents.tools import Schema, bare_schema
from agents.trace import Call, Message
from agents.vocabulary import Vocabulary

_PLACEHOLDER = "placeholder7c1f"
_USER: Message = {"role": "user", "content": "?"}
_ASSISTANT: Message = {"role": "assistant", "content": _PLACEHOLDER}
_CLOSE_REASONING = f"\n{THINK_CLOSE}\n\n"


def call_message(call: Call) -> Message:
    """An assistant message that makes one call, such as a step of a worked example."""
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call.model_dump()}]}


class ChatCodec:
    """A model's chat template and tokenizer. What the template can express is found by rendering small probes."""

    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self._options = dict(template_options or {})
        self._template = tokenizer.get_chat_template() if tokenizer.chat_template else plain_chat.PLAIN_TEMPLATE
        self.vocabulary = Vocabulary(tokenizer, self._template)

        self._prompt = self._render([_USER])
        self.opens_thinking = self._prompt.rstrip().endswith(THINK_OPEN)
        """Whether each reply starts inside a reasoning block."""
        self.may_think = not self._prompt.rstrip().endswith(THINK_CLOSE)
        self.knows_thinking = THINK_OPEN in self._template
        self.can_think = self.may_think and self.knows_thinking
        """Whether the template knows reasoning and leaves it open to the model."""

        end = self.vocabulary.first_control(self._after_reply([_USER])) or tokenizer.eos_token
        if end is None:
            raise UserError("the tokenizer has no token that ends a reply: set its eos_token")
        self._end: str = end
        self.end_id: int = tokenizer.convert_tokens_to_ids(end)
        other_ends = (tokenizer.eos_token_id, self.vocabulary.controls.get("<|endoftext|>"))
        self.stop_ids = frozenset({self.end_id, *(token for token in other_ends if token is not None)})

        self._has_system = _PLACEHOLDER in self._probe([{"role": "system", "content": _PLACEHOLDER}, _USER])
        probe = Call(name=_PLACEHOLDER, arguments={"key": "value"})
        called = self._probe([_USER, call_message(probe)], prompt=False)
        written = called[max(called.rfind(CALL_OPEN), 0) :]
        calls = outline_reply(written, in_thinking=False, truncated=False).calls
        schema = {"name": _PLACEHOLDER, "description": "", "parameters": {"type": "object", "properties": {}}}
        self._has_tools = bool(calls) and _PLACEHOLDER in self._probe([_USER], [schema])
        self._has_results = self._has_tools and "result7c1f" in self._probe(
            [_USER, _ASSISTANT, {"role": "tool", "content": "result7c1f"}]
        )
        self.writes_xml = self._has_tools and "<function=" in written

    def with_thinking(self, thinking: bool | None) -> "ChatCodec":
        """The same template with this `enable_thinking`. None is its own default."""
        return ChatCodec(self.tokenizer, AgentSettings(thinking=thinking).template_options)

    def opening(self, messages: Sequence[Message], tools: Sequence[Schema] = ()) -> list[int]:
        """The first prompt, up to where the reply starts."""
        if not messages:
            raise UserError("a conversation needs at least one message")
        quoted, tools = self._adapt(messages), self.vocabulary.quote(tools)
        if tools and not self._has_tools:
            quoted, tools = plain_chat.with_tools_in_system(quoted, tools), ()
        if not self._has_system:
            quoted = plain_chat.with_system_as_user(quoted)
        return self.vocabulary.encode(self._render(quoted, tools))

    def continuation(self, messages: Sequence[Message], last_token: int, *, in_thinking: bool = False) -> list[int]:
        """What follows a reply that ended in `last_token`: the rest of its turn, `messages`, and the next prompt.

        `in_thinking` says that the reply was cut inside its reasoning, which is then closed.
        """
        text = self._after_reply(self._adapt(messages))
        if last_token == self.end_id and self.vocabulary.first_control(text) == self._end:
            # Encoded with the end token in place, since tokenizers treat the start of a text differently.
            return self.vocabulary.encode(text[text.index(self._end) :])[1:]
        return self.vocabulary.encode(_CLOSE_REASONING * in_thinking + text)

    def forced_reply(self, call: Call) -> list[int]:
        """A whole reply that makes `call` without reasoning, as the template writes it."""
        text = self._render([_USER, *self._adapt([call_message(call)])], prompt=False)
        start = text.index(CALL_OPEN)
        lead = text[len(self._prompt) : start] if text.startswith(self._prompt) else ""
        if self.opens_thinking and THINK_CLOSE not in lead:
            lead = _CLOSE_REASONING
        return [*self.vocabulary.encode(lead + text[start : text.rindex(CALL_CLOSE)] + CALL_CLOSE), self.end_id]

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(ids)

    def reply_text(self, ids: Sequence[int]) -> str:
        """A reply without its stop token."""
        return self.decode(ids if self.is_cut(ids) else ids[:-1])

    def is_cut(self, reply: Sequence[int]) -> bool:
        return not reply or reply[-1] not in self.stop_ids

    def _adapt(self, messages: Sequence[Message]) -> plain_chat.Messages:
        quoted = self.vocabulary.quote(plain_chat.with_text_content(list(messages)))
        if not self._has_tools:
            quoted = plain_chat.with_calls_as_text(quoted)
        return quoted if self._has_results else plain_chat.with_results_as_user(quoted)

    def _after_reply(self, messages: Sequence[Message]) -> str:
        _, found, rest = self._render([_USER, _ASSISTANT, *messages]).partition(_PLACEHOLDER)
        if not found:
            raise UserError("the model's chat template drops earlier replies, so it cannot hold a conversation")
        return rest

    def _render(self, messages: Sequence[Message], tools: Sequence[Schema] = (), *, prompt: bool = True) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=[{"type": "function", "function": bare_schema(tool)} for tool in tools] or None,
                chat_template=self._template,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._options,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"the model's chat template refused the messages: {error}") from error

    def _probe(self, messages: Sequence[Message], tools: Sequence[Schema] = (), *, prompt: bool = True) -> str:
        try:
            return self._render(messages, tools, prompt=prompt)
        except UserError:
            return ""
