import gc
import json
import time
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from agents import parse_reply
from agents.call_formats import HERMES
from agents.plain_chat import call_text
from agents.syntax import outline_reply
from agents.trace import Call

CASES = [json.loads(line) for line in (Path(__file__).parent / "tool_calls.jsonl").read_text().splitlines()]
BASH = CASES[0]["tools"]


def xml(value):
    return f"<tool_call>\n<function=bash>\n<parameter=command>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_cases(case, wrapped):
    tools = [{"type": "function", "function": tool} if wrapped else tool for tool in case["tools"]]
    truncated = case["stop_reason"] == "length"
    reply = parse_reply(case["raw"], tools, in_thinking=case["prompt_opens_think"], truncated=truncated)
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.calls]
    assert json.dumps(calls) == json.dumps(case["expected_calls"])
    assert reply.error == case["expected_error"]
    assert bool(reply.detail) == bool(reply.error)
    assert all(case["raw"].startswith(("<tool_call>", "<function="), call.offset) for call in reply.calls)


@pytest.mark.parametrize("value", [xml("ls"), f"echo '{xml('ls').replace(chr(10), '')}'", "grep '<parameter=x>' f"])
def test_a_value_may_hold_call_markup(value):
    assert [call.arguments for call in parse_reply(xml(value), BASH).calls] == [{"command": value}]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (call_text("bash", {"command": "ls", "colour": 1}), "bad_argument"),
        (call_text("bash", {"command": "ls", "timeout": 3.0}), "bad_argument"),
        (call_text("bash", {"command": "ls", "timeout": True}), "bad_argument"),
        (call_text("bash", {"command": None}), "bad_argument"),
        ('<tool_call>{"name": "bash", "arguments": {"command": "a", "command": "b"}}</tool_call>', "malformed"),
        ('<tool_call>{"name": "bash", "command": "a"}</tool_call>', "malformed"),
        ("<tool_call>\nbash(ls)\n</tool_call>", "malformed"),
    ],
)
def test_mistakes_are_reported(text, error):
    reply = parse_reply(text, BASH)
    assert (reply.calls, reply.error) == ([], error)


def test_unclosed_reasoning_runs_only_the_call_it_ends_on():
    reply = parse_reply(f"Maybe\n{xml('draft')}\nNo.\n{xml('ls')}", BASH, in_thinking=True)
    assert [call.arguments["command"] for call in reply.calls] == ["ls"]
    assert reply.reasoning.endswith("No.") and not reply.reasoning_closed


@pytest.mark.parametrize("in_thinking", [False, True])
@pytest.mark.parametrize("head", ["", "<tool_call>", "<function=bash><parameter=command>", '<tool_call>{"name":'])
@pytest.mark.parametrize("unit", ["a<tool_call> ", "<function=", "<parameter=a>", "</parameter> ", "[", " ", "\n", "9"])
def test_hostile_replies_parse_quickly(head, unit, in_thinking):
    # Neither the threads nor the garbage of earlier tests are the parser's work.
    gc.disable()
    try:
        began = time.thread_time()
        assert not parse_reply(head + unit * 100_000, BASH, in_thinking=in_thinking).calls
        assert time.thread_time() - began < 1
    finally:
        gc.enable()


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=bash>", "</function>", "<parameter=command>"]
PIECES += ["</parameter>", "\n", "x", '{"name": "bash", "arguments": ', '{"command": "a"}', "}", "\ud83d", xml("ls")]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES)).map("".join), st.booleans(), st.booleans())
def test_any_reply_parses_into_storable_calls(text, in_thinking, truncated):
    reply = parse_reply(text, BASH, in_thinking=in_thinking, truncated=truncated)
    assert (reply.error == "truncated") == truncated
    for call in reply.calls:
        assert isinstance(call.arguments["command"], str)
        assert Call(name=call.name, arguments=call.arguments).model_dump_json()


@given(st.text())
def test_any_text_survives_both_formats(value):
    for text in (xml(value), call_text("bash", {"command": value})):
        assert parse_reply(text, BASH).calls[0].arguments == {"command": value}


def test_a_broken_call_keeps_no_frames_alive():
    problem = outline_reply('<tool_call>{"name', in_thinking=False, truncated=True, call_format=HERMES).problem
    assert problem.kind == "malformed" and problem.__traceback__ is problem.__context__ is None
