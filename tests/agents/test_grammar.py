import numpy as np
import pytest

from agents import parse_reply
from agents.constraint import reply_constraint
from agents.errors import UserError
from agents.trace import Call
from tests.agents.fakes import SCHEMAS, codec_for

PROPERTIES = {
    "mode": {"type": "string", "enum": ["view", "create"]},
    "path": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "lines": {"type": "array", "items": {"type": "integer"}},
    "force": {"type": "boolean"},
}
TOOLS = [*SCHEMAS, {"name": "edit", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["mode"]}}]
TEMPLATES = [None, "qwen3", "qwen3_6", "qwen3_5_nothink", "qwen3_coder"]


@pytest.mark.parametrize("template", TEMPLATES)
def test_uniformly_random_tokens_make_one_sound_call(template):
    codec, rng = codec_for(template), np.random.default_rng(0)
    for _ in range(8):
        constraint, ids = reply_constraint(codec, TOOLS, 256), []
        while codec.is_cut(ids):
            ids.append(int(rng.choice(np.flatnonzero(constraint.allowed()))))
            constraint.advance(ids[-1])
            assert len(ids) <= 256
        reply = parse_reply(codec.reply_text(ids), TOOLS, in_thinking=codec.opens_thinking)
        assert (len(reply.calls), reply.error) == (1, None), codec.decode(ids)


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_templates_own_call_is_allowed(template):
    codec = codec_for(template)
    constraint = reply_constraint(codec, TOOLS, 8192)
    for token in codec.forced_reply(Call(name="edit", arguments={"mode": "view", "path": 'a<"é"\n', "lines": [1, 2]})):
        assert constraint.allowed()[token]
        constraint.advance(token)


def test_a_schema_beyond_the_grammar_is_refused():
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(UserError, match="cannot be constrained"):
        reply_constraint(codec_for(), [{"name": "f", "parameters": schema}], 24)


def test_a_model_that_knows_no_reasoning_cannot_open_any():
    codec = codec_for()
    constraint = reply_constraint(codec, TOOLS, 24)
    with pytest.raises(UserError, match="cannot follow"):
        for token in codec.vocabulary.encode("<think>"):
            constraint.advance(token)


@pytest.mark.parametrize("template", [None, "qwen3", "qwen3_coder"])
def test_a_text_is_closed_only_when_the_tokens_run_out_and_that_is_flagged(template):
    codec = codec_for(template, enable_thinking=False)
    for words, fits in [(20, True), (80, False)]:
        wanted = codec.forced_reply(Call(name="echo", arguments={"text": " information" * words}))
        constraint, ids = reply_constraint(codec, TOOLS, 64), []
        while codec.is_cut(ids):
            allowed = constraint.allowed()
            ids.append(wanted[len(ids)] if allowed[wanted[len(ids)]] else int(allowed.argmax()))
            constraint.advance(ids[-1])
        assert (ids == wanted, constraint.hurried) == (fits, not fits)
        assert len(codec.parse(ids, TOOLS).calls) == 1 and (fits or 62 <= len(ids) <= 64)
