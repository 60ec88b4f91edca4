import pytest

from agents.trace import Mark, Trace, Turn
from harness.steering.behaviour import choice_of
from tests.agents.fakes import codec_for


@pytest.mark.parametrize(
    ("template", "cut", "choice"),
    [
        ("smollm3", '{"name": "search", "argu', "search"),
        ("smollm3", '{"na', None),
        ("smollm3", '<tool_call>\n{"name": "search", "argu', "search"),
        ("smollm3", "It is", ""),
        ("qwen3", '{"name": "search", "argu', ""),
    ],
)
def test_a_cut_call_names_its_tool_in_the_models_own_format(template, cut, choice):
    codec = codec_for(template)
    ids = (codec.end_id, *codec.vocabulary.encode(cut))
    turn = Turn(start=1, end=len(ids), truncated=True)
    trace = Trace(messages=(), token_ids=ids, turns=(turn,), marks=(), stop_reason="replay_cut")
    assert choice_of(codec, trace, Mark(position="pre_tool", turn=0, token_index=0)) == choice
