"""A model's chat template, and what it can express. That is found by rendering small conversations."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from inspect import signature
from typing import Any

from jinja2 import TemplateError

from agents import plain_chat
from agents.call_formats import HERMES, HERMES_OR_BARE, QWEN_XML, CallFormat, format_of
from agents.call_readers import CALL_OPEN
from agents.errors import UserError
from agents.settings import TODAY, ChatSettings
from agents.syntax import THINK_CLOSE, THINK_OPEN, outline_reply
from agents.tools import Schema, bare_schema
from agents.trace import Call, Message

PLACEHOLDER = "placeholder7c1f"
USER: Message = {"role": "user", "content": "?"}
ASSISTANT: Message = {"role": "assistant", "content": PLACEHOLDER}
PROBE_CALL = Call(name=PLACEHOLDER, arguments={"key": "value"})
PROBE_TOOL = {"name": PLACEHOLDER, "description": "", "parameters": {"type": "object", "properties": {}}}
_RESULT: Message = {"role": "tool", "name": PLACEHOLDER, "content": "result7c1f"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_EMPTY_REASONING = rf"(?:{THINK_OPEN}\s*{THINK_CLOSE}\s*)?"


def call_message(*calls: Call) -> Message:
    """An assistant message that makes calls, such as a step of a worked example."""
    written: list[Any] = [{"type": "function", "function": call.model_dump()} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": written}


class ChatTemplate:
    """With `first_scaffold`, it renders as version 0.1.0 did, for the runs that were made so."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], first_scaffold: bool) -> None:
        self._tokenizer, self._options = tokenizer, ChatSettings().template_options | dict(options)
        self.text: str = tokenizer.get_chat_template() if tokenizer.chat_template else plain_chat.PLAIN_TEMPLATE
        self.text = _with_date(self.text, self._options.pop(TODAY))
        self._check_options()
        self._keeps_reasoning = not first_scaffold
        self.prompt = self.render([USER])
        self.has_system = PLACEHOLDER in self._probe([{"role": "system", "content": PLACEHOLDER}, USER])

        listing = self._probe([USER], [PROBE_TOOL])
        called = self._probe(plain_chat.with_call_ids([USER, call_message(PROBE_CALL)]), prompt=False)
        own = _format_of_call(called[called.find("?") :]) if PLACEHOLDER in listing else None
        self.writes_calls = own in (HERMES, QWEN_XML) if first_scaffold else own is not None
        # SmolLM3 asks for calls in its tool prompt, and leaves it to the caller to write earlier ones.
        asks_only = PLACEHOLDER not in called and f'{CALL_OPEN}\n{{"name"' in listing and not first_scaffold
        self.lists_tools = self.writes_calls or (asks_only and PLACEHOLDER in listing)
        self.call_format: CallFormat = own if own and self.writes_calls else HERMES_OR_BARE if asks_only else HERMES
        self.has_other_format = PLACEHOLDER in called and not self.writes_calls
        """The model was trained on calls that no `CallFormat` reads."""

        answered = self._with_ids([USER, ASSISTANT, _RESULT])
        self.has_results = self.lists_tools and str(_RESULT["content"]) in self._probe(answered)
        self._user_may_follow_results = bool(self._probe([*answered, USER]))

    def adapted(self, messages: plain_chat.Messages) -> plain_chat.Messages:
        """With what the template has no form for as ordinary text."""
        if not self.writes_calls:
            messages = plain_chat.with_calls_as_text(messages)
        if not self.has_results:
            return plain_chat.with_results_as_user(messages)
        return self._with_ids(messages if self._user_may_follow_results else plain_chat.with_user_in_result(messages))

    def opening(self, messages: plain_chat.Messages, tools: Sequence[Schema]) -> str:
        thoughts = {
            place: str(thought).strip()
            for place, message in enumerate(messages)
            if self._keeps_reasoning and (thought := next(filter(None, map(message.get, _REASONING_KEYS)), None))
        }
        text = self._opening(messages, tools, thoughts, in_content=())
        # Many templates drop the reasoning of all replies but the last, and others have no field for it.
        if dropped := [place for place in thoughts if _stand_in(place) not in text]:
            text = self._opening(messages, tools, thoughts, in_content=dropped)
        for place, thought in thoughts.items():
            if _stand_in(place) not in text:
                raise UserError(f"the model's chat template has no room for the reasoning of message {place + 1}")
            if place in dropped:
                block = f"{THINK_OPEN}\n{_stand_in(place)}\n{THINK_CLOSE}\n\n"
                text = re.sub(rf"{_EMPTY_REASONING}{_stand_in(place)}\n*", block, text)
            text = text.replace(_stand_in(place), thought)
        return text

    def after_reply(self, messages: Sequence[Message], *, prompt: bool = True) -> str:
        _, found, rest = self.render([USER, ASSISTANT, *messages], prompt=prompt).partition(PLACEHOLDER)
        if not found:
            raise UserError("the model's chat template drops earlier replies, so it cannot hold a conversation")
        return rest

    def render(self, messages: Sequence[Message], tools: Sequence[Schema] = (), *, prompt: bool = True) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tools=[{"type": "function", "function": bare_schema(tool)} for tool in tools] or None,
                chat_template=self.text,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._options,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"the model's chat template refused the messages: {error}") from error

    def _opening(
        self,
        given: plain_chat.Messages,
        tools: Sequence[Schema],
        thoughts: Mapping[int, str],
        in_content: Sequence[int],
    ) -> str:
        messages = list(given)
        for place in thoughts:
            bare = {key: value for key, value in given[place].items() if key not in _REASONING_KEYS}
            key, rest = ("content", bare["content"]) if place in in_content else ("reasoning_content", "")
            messages[place] = bare | {key: _stand_in(place) + rest}
        messages = self.adapted(messages)
        if tools and not self.lists_tools:
            messages, tools = plain_chat.with_tools_in_system(messages, tools), ()
        return self.render(messages if self.has_system else plain_chat.with_system_as_user(messages), tools)

    def _with_ids(self, messages: Sequence[Message]) -> plain_chat.Messages:
        return plain_chat.with_call_ids(messages) if self.call_format.has_ids else list(messages)

    def _probe(self, messages: Sequence[Message], tools: Sequence[Schema] = (), *, prompt: bool = True) -> str:
        try:
            return self.render(messages, tools, prompt=prompt)
        except UserError:
            return ""

    def _check_options(self) -> None:
        """A template ignores a variable that it does not know, so a slip of the pen would change nothing."""
        ours = {"messages", *signature(self._tokenizer.apply_chat_template).parameters} - {"documents"}
        for name in self._options.keys() - {"enable_thinking"}:
            if name in ours or not re.search(rf"\b{re.escape(name)}\b", self.text):
                raise UserError(f"--template {name}: the model's chat template has no such option")


def _with_date(template: str, today: date) -> str:
    """transformers passes no function to a template, so a macro takes the place of its clock."""
    if "strftime_now" not in template:
        return template
    codes = ("%-d", "%-m", *(f"%{letter}" for letter in "aAbBcdDeFHIjmMpRSTuUwWxXyYzZ"))
    filters = "".join(f" | replace({code!r}, {today.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro +%}" + template


def _stand_in(place: int) -> str:
    return f"thought7c1f{place}x"


def _format_of_call(text: str) -> CallFormat | None:
    """The format that reads `PROBE_CALL` back from a rendered conversation."""
    own = format_of(text)
    reply = text[max(text.rfind(CALL_OPEN), 0) :]
    calls = outline_reply(reply, in_thinking=False, truncated=False, call_format=own).calls if own else ()
    return own if [call.name for call in calls] == [PLACEHOLDER] else None
