"""A chat completion request: all that it may ask for, and the refusal of everything else."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from agents.errors import UserError
from agents.normal_form import normalised
from agents.schemas import normal_tools
from agents.trace import Record
from harness.collect.prompts import stored_tools
from harness.collect.serve.errors import RequestError
from harness.common.records import validated
from harness.runs.settings import Alpha, ServeSettings

MOST_BYTES, MOST_DEPTH, MOST_MESSAGES, MOST_TOOLS = 16 << 20, 64, 20_000, 512
HEADER_PREFIX = "x-rollprobe-"
NEUTRAL: dict[str, Any] = {
    "n": 1,
    "stop": [],
    "logprobs": False,
    "top_logprobs": 0,
    "logit_bias": {},
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "modalities": ["text"],
}
"""Parameters that are taken only with the value that asks for nothing."""
WITHOUT_EFFECT = {"user", "safety_identifier", "store", "service_tier", "prompt_cache_key", "prompt_cache_retention"}
"""They are about billing and logging, and change no reply."""
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty"}


class Choices(BaseModel):
    """What a client can say in `metadata` or in headers. Other keys are its own."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    instance_id: str | None = Field(None, min_length=1, max_length=512)
    attempt: int | None = Field(None, ge=0, le=10**9)
    group: str | None = Field(None, min_length=1, max_length=512)
    direction: str | None = None
    alpha: Alpha | None = None


class StreamOptions(Record):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class ChatRequest(Record):
    model: str
    messages: list[Any] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: list[dict[str, Any]] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    metadata: Choices = Choices()
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None

    @classmethod
    def read(cls, body: bytes, headers: Mapping[str, str], settings: ServeSettings) -> Self:
        values = {name: value for name, value in _document(body).items() if value is not None}
        fixed = settings.template_options
        asked = values.pop("chat_template_kwargs", {})
        if not isinstance(asked, dict):
            raise RequestError("chat_template_kwargs must be an object", param="chat_template_kwargs")
        asked |= {name: values.pop(name) for name in ["reasoning_effort"] if name in values}
        if name := next((name for name in asked if asked[name] != fixed.get(name)), None):
            message = f"{name:.80} is the same for a whole run: start the server with --thinking or --template"
            raise RequestError(message, "unsupported_parameter", name[:80])
        for name in values.keys() - cls.model_fields.keys():
            if (value := values.pop(name)) != NEUTRAL.get(name) and name not in WITHOUT_EFFECT:
                message = f"rollprobe cannot honour {name:.80} = {value!r:.80}; leave it out"
                raise RequestError(message, "unsupported_parameter", name[:80])
        named = {
            name.removeprefix(HEADER_PREFIX).replace("-", "_"): value
            for name, value in headers.items()
            if name.startswith(HEADER_PREFIX)
        }
        if unknown := named.keys() - Choices.model_fields.keys():
            raise RequestError(f"no header takes {min(unknown)}; there are {', '.join(Choices.model_fields)}")
        if isinstance(metadata := values.get("metadata", {}), dict):
            values["metadata"] = named | metadata
        request = validated(cls, values, "the request")
        if request.model not in (settings.model, settings.model.rstrip("/").rpartition("/")[2]):
            message = f"this server has {settings.model}, and no model {request.model!r:.80}"
            raise RequestError(message, "model_not_found", "model", 404)
        return request.model_copy(update={"tools": json.loads(_checked_tools(json.dumps(request.tools)))})

    @cached_property
    def chat(self) -> list[dict[str, Any]]:
        """The messages in one spelling."""
        return normalised(self.messages)

    @cached_property
    def schemas(self) -> tuple[dict[str, Any], ...]:
        return stored_tools(self.tools)

    @property
    def callable_schemas(self) -> list[dict[str, Any]]:
        """All tools stay in the prompt, whatever `tool_choice` says, so that the conversation goes on."""
        if isinstance(choice := self.tool_choice, str):
            chosen = list(self.schemas) * (choice != "none")
        else:
            chosen = [schema for schema in self.schemas if choice.get("function") == {"name": schema["name"]}]
        if not chosen and choice not in ("auto", "none"):
            raise RequestError("tool_choice names no function of `tools`", param="tool_choice")
        return chosen

    def is_strict(self, name: str) -> bool:
        return any(tool["function"].get("strict") for tool in self.tools if tool["function"]["name"] == name)

    @property
    def sampling(self) -> dict[str, JsonValue]:
        """The run's settings that it replaces."""
        given = self.model_dump(include=SAMPLING, exclude_none=True)
        if self.top_k in (0, -1):  # other servers' ways to say no limit
            given["top_k"] = None
        if most := self.max_completion_tokens or self.max_tokens:
            given["max_new_tokens"] = most
        return given | ({} if self.tool_choice in ("auto", "none") else {"constrain": True})


def _document(body: bytes) -> dict[str, Any]:
    too_deep = RequestError(f"a request may nest at most {MOST_DEPTH} deep")
    try:
        level = [values := json.loads(body)]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"the request is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise RequestError("the request must be a JSON object")
    for _ in range(MOST_DEPTH):
        inside = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inside if isinstance(item, dict | list)]):
            return values
    raise too_deep


@lru_cache(maxsize=16)
def _checked_tools(text: str) -> str:
    """In the normal form. A scaffold sends the same tools with each request, and checking them is slow."""
    from jsonschema import Draft202012Validator, SchemaError

    given = json.loads(text)
    if not all(tool.get("type") == "function" and isinstance(tool.get("function"), dict) for tool in given):
        raise RequestError('each tool needs "type": "function", and a `function` with a `name`', param="tools")
    try:
        tools = normal_tools(given)
    except UserError as error:
        raise RequestError(str(error), param="tools") from None
    for function in (tool["function"] for tool in tools):
        try:
            Draft202012Validator.check_schema(function.get("parameters", {}))
        except SchemaError as error:
            raise RequestError(f"the schema of {function['name']:.80}: {error.message:.200}", param="tools") from None
        _check_references(function["name"], function.get("parameters", {}))
    return json.dumps(tools)


def _check_references(name: str, schema: dict[str, Any]) -> None:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    for target in map(json.loads, re.findall(r'[{ ]"\$(?:ref|dynamicRef)": ("(?:[^"\\]|\\.)*")', json.dumps(schema))):
        with suppress(Unresolvable, TypeError, ValueError):
            if target.startswith("#") and isinstance(resolver.lookup(target).contents, dict | bool):
                continue
        message = f"the schema of {name:.80} may refer only to its own parts, and {target:.80} is none"
        raise RequestError(message, param="tools")
