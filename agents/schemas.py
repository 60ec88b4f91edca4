"""Tool schemas as people publish them, in one spelling.

Arrow, and so parquet and the `datasets` library, gives every object of a column the keys of all the others, as nulls.
"""

import json
from contextlib import suppress
from typing import Any

from agents.errors import UserError
from agents.tools import Schema

_PARAMETERS = ("parameters", "input_schema", "inputSchema")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
"""Keywords whose own keys are names, and no keywords."""
_VALUES = ("default", "const", "enum", "examples")
"""Keywords that hold data, where a null can be meant."""


def from_json_text(value: Any) -> Any:
    """A table can hold a list or an object only as JSON text. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def normal_tools(given: Any) -> list[dict[str, Any]]:
    """Each with its schema as `parameters`, and no null keyword. OpenAI's wrapper stays where there is one."""
    given = from_json_text(given)
    tools = [_with_parameters(from_json_text(tool)) for tool in (given if isinstance(given, list | tuple) else [given])]
    # `"default": null` is often meant, so it counts as padding only beside other padding.
    return tools if _without_nulls(tools, False) == tools else _without_nulls(tools, True)


def is_open(schema: Schema) -> bool:
    """Whether an object may have keys that its schema does not name."""
    if "additionalProperties" in schema:
        return schema["additionalProperties"] is not False
    return schema.get("type") == "object" and "properties" not in schema


def without_padding(value: Any, schema: Any) -> Any:
    """A call's arguments, less the nulls that their schema has no place for."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [without_padding(item, schema["items"]) for item in value] if "items" in schema else value
    if not isinstance(value, dict) or is_open(schema):
        return value
    named = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    return {
        key: without_padding(item, named[key]) if _has_shape(named.get(key)) else item
        for key, item in value.items()
        if item is not None or (key in named and _takes_null(named[key]))
    }


def _has_shape(schema: Any) -> bool:
    return isinstance(schema, dict) and ("properties" in schema or _has_shape(schema.get("items")))


def _takes_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return bool(schema)
    if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        return any(map(_takes_null, options))
    return "null" in str(schema.get("type", "null"))


def _with_parameters(tool: Any) -> dict[str, Any]:
    if isinstance(tool, dict) and tool.get("function") is not None:
        return tool | {"function": _with_parameters(from_json_text(tool["function"]))}
    if not (isinstance(tool, dict) and isinstance(tool.get("name"), str)):
        raise UserError("each tool must be a JSON schema with a `name`")
    spelling = next((key for key in _PARAMETERS if tool.get(key) is not None), None)
    if spelling and not isinstance(from_json_text(tool[spelling]), dict):
        raise UserError(f"the `{spelling}` of the tool {tool['name']:.80} must be a JSON schema")
    # The order of the keys is part of the prompt.
    return dict(
        ("parameters", from_json_text(value)) if key == spelling else (key, value)
        for key, value in tool.items()
        if key == spelling or key not in (*_PARAMETERS, "cache_control")
    )


def _without_nulls(schema: Any, padded: bool) -> Any:
    if isinstance(schema, list):
        return [_without_nulls(item, padded) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for key, value in schema.items():
        if value is None:
            is_nullable = "null" in str([schema.get(keyword) for keyword in ("type", "anyOf", "oneOf")])
            if (key == "const" and not padded) or (key == "default" and (is_nullable or not padded)):
                kept[key] = value
        elif key in _BY_NAME and isinstance(value, dict):
            kept[key] = {name: _without_nulls(part, padded) for name, part in value.items() if part is not None}
        else:
            kept[key] = value if key in _VALUES else _without_nulls(value, padded)
    return kept
