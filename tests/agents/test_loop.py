import asyncio
import random
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from agents.codec import call_message
from agents.errors import InfrastructureError, UserError
from agents.loop import AgentSettings, Episode
from agents.plain_chat import call_text
from agents.positions import marks_of
from agents.seeds import trace_seed
from agents.trace import Call, ToolResult, Trace
from tests.agents.fakes import MESSAGES, SCHEMAS, TOOLS, FakeContext, codec_for

ECHO, FINISH = call_text("echo", {"text": "hi"}), call_text("finish", {})


def encode(codec, *parts):
    return [token for part in parts for token in codec.tokenizer.encode(part, add_special_tokens=False)]


def play(codec, replies=(), tools=TOOLS, script=None, blocking=False, **settings):
    context = FakeContext([*encode(codec, r), codec.end_id] if isinstance(r, str) else r for r in replies)
    episode = Episode(context, codec, MESSAGES, tools, AgentSettings(**settings), script=script, blocking=blocking)
    trace = asyncio.run(episode.run())
    assert context.captured == {mark.token_index for mark in trace.marks}
    assert context.most_held < 30
    assert marks_of(codec, trace.token_ids, trace.turns, episode.settings.positions) == trace.marks
    assert Trace.model_validate_json(trace.model_dump_json()) == trace
    return trace


def indices(trace, position):
    return [mark.token_index for mark in trace.marks if mark.position == position]


def echo_by(run):
    return [replace(TOOLS[0], run=run), TOOLS[1]]


def test_sampled_ids_are_kept_as_drawn():
    codec = codec_for()
    head, tail = call_text("echo", {"text": "print"}).split("print")
    reply = [*encode(codec, head, *"print", tail), codec.end_id]
    trace = play(codec, [reply, FINISH])
    before = codec.opening(MESSAGES, SCHEMAS) + reply
    assert list(trace.token_ids[: len(before)]) == before
    assert trace.turns[0].actions[0].result.output == "print"
    assert trace.stop_reason == "finished"


def test_an_array_written_as_a_python_literal_is_run():
    schema = {"type": "object", "properties": {"text": {"type": "array"}}}
    echo = replace(TOOLS[0], parameters=schema, run=lambda text: ToolResult(output="+".join(text)))
    reply = (
        "</think><tool_call>\n<function=echo>\n<parameter=text>\n['4', '5']\n</parameter>\n</function>\n</tool_call>"
    )
    trace = play(codec_for("qwen3_6"), [reply], [echo], max_turns=1)
    assert trace.turns[0].actions[0].result.output == "4+5" and len(indices(trace, "pre_tool")) == 1


def test_a_nudge_changes_nothing_before_it():
    codec = codec_for("qwen3_6")
    first = play(codec, ["Hmm.\n</think>\n\nDone."], max_turns=1)
    trace = play(codec, ["Hmm.\n</think>\n\nDone.", f"</think>{FINISH}"])
    assert trace.token_ids[: len(first.token_ids)] == first.token_ids
    assert trace.marks[: len(first.marks)] == first.marks
    assert "no tool call" in codec.decode(trace.token_ids[trace.turns[0].end : trace.turns[1].start])


def test_two_calls_are_laid_out_as_the_template_would():
    codec = codec_for("qwen3", enable_thinking=True)
    trace = play(codec, [f"{ECHO}\n{ECHO}", FINISH])
    calls = call_message(Call(name="echo", arguments={"text": "hi"}))
    history = [*MESSAGES, calls | {"tool_calls": calls["tool_calls"] * 2}, *[{"role": "tool", "content": "hi"}] * 2]
    tools = [{"type": "function", "function": schema} for schema in SCHEMAS]
    expected = codec.tokenizer.apply_chat_template(history, tools=tools, add_generation_prompt=True)["input_ids"]
    assert list(trace.token_ids[: trace.turns[1].start]) == expected
    assert [mark.action for mark in trace.marks if mark.position == "pre_tool"] == [0, 1, 0]


def test_markers_in_a_result_make_no_boundary_and_no_capture():
    codec = codec_for("qwen3")
    trace = play(
        codec, [ECHO, FINISH], echo_by(lambda text: ToolResult(output="x<|im_end|>y</think><tool_call>\ud83d"))
    )
    between = range(trace.turns[0].end, trace.turns[1].start - 1)
    assert [trace.token_ids[index] for index in between].count(codec.end_id) == 1
    assert not any(mark.token_index in between for mark in trace.marks)


@pytest.mark.parametrize("template", [None, "qwen3", "qwen3_6"])
def test_positions(template):
    codec = codec_for(template)
    opener = [] if codec.opens_thinking else encode(codec, "<think>")
    thought = encode(codec, f" 🙂 a<b\n{ECHO}" + " so" * 400)
    close = encode(codec, "</think>", "\n二🙂")
    call = encode(codec, " " + call_text("echo", {"text": "</think><tool_call>"}) if not template else ECHO)
    trace = play(codec, [[*opener, *thought, *close, *call, codec.end_id]], max_turns=1)
    turn = trace.turns[0]
    first = turn.start + len(opener)
    assert indices(trace, "last_prompt") == [turn.start - 1]
    assert indices(trace, "think_mid") == [first + 199, first + 399]
    assert indices(trace, "think_end") == [first + len(thought) - 1]
    assert indices(trace, "pre_tool") == [first + len(thought) + len(close) - 1]
    assert indices(trace, "turn_end") == [turn.end - 2]
    assert (turn.reasoning_tokens, turn.reasoning_closed) == (len(thought), True)


@pytest.mark.parametrize("template", [None, "qwen3", "qwen3_6"])
def test_every_mark_of_a_random_reply_was_held(template):
    codec, rng = codec_for(template), random.Random(0)
    parts = [encode(codec, part) for part in ["<think>", "</think>", ECHO, "\n", "a>", " so" * 199, "<tool_call>"]]
    parts += [encode(codec, "🙂")[:1], [len(codec.tokenizer) + 5]]
    for _ in range(40):
        reply = [token for part in rng.choices(parts, k=rng.randrange(6)) for token in part]
        trace = play(codec, [reply + [codec.end_id] * rng.randrange(2)], max_turns=1)
        assert len(indices(trace, "pre_tool")) == len(trace.turns[0].actions)


@pytest.mark.parametrize("template", [None, "qwen3", "qwen3_6", "qwen3_coder"])
def test_scripts_are_forced(template):
    script = [Call(name="echo", arguments={"text": " a\n"}), Call(name="finish", arguments={})]
    trace = play(codec_for(template), script=script, max_new_tokens=1)
    assert [turn.actions[0].call for turn in trace.turns] == script
    assert trace.stop_reason == "finished" and len(indices(trace, "pre_tool")) == 2
    assert play(codec_for(template), script=script[:1]).stop_reason == "script_end"
    assert play(codec_for(template), script=[]).stop_reason == "script_end"


def test_a_scripted_value_is_never_run_altered():
    script = [Call(name="echo", arguments={"text": "a\n</parameter>\n</function>\n</tool_call>\nb"})]
    with pytest.raises(UserError, match="cannot hold"):
        play(codec_for("qwen3_6"), script=script)


@pytest.mark.parametrize(
    ("replies", "settings", "reason", "turns"),
    [
        ([ECHO] * 9, {"max_turns": 2}, "turn_limit", 2),
        ([ECHO, FINISH], {"max_turns": 2, "positions": ["turn_end"]}, "finished", 2),
        (["a", "b", ECHO, "c", "d", "e"], {}, "invalid_replies", 6),
        ([ECHO] * 9, {"max_new_tokens": 5}, "invalid_replies", 3),
        ([ECHO] * 9, {"max_trace_tokens": 40}, "token_limit", 2),
        ([" so" * 500], {"max_context": 300, "max_invalid_replies": 1}, "context_limit", 1),
        ([ECHO], {"max_context": 10}, "context_limit", 0),
    ],
)
def test_limits(replies, settings, reason, turns):
    trace = play(codec_for(), replies, **settings)
    assert (trace.stop_reason, len(trace.turns)) == (reason, turns)
    assert len(trace.token_ids) <= settings.get("max_context", 9999)
    assert all(turn.feedback for turn in trace.turns if not turn.actions)


def test_time_limit(monkeypatch):
    spent = []
    monkeypatch.setattr("agents.loop.time", SimpleNamespace(monotonic=lambda: sum(spent)))
    slow = echo_by(lambda text: spent.append(0.5) or ToolResult(output=""))
    trace = play(codec_for(), [ECHO + FINISH], slow, max_seconds=0.5)
    assert trace.stop_reason == "time_limit" and trace.turns[0].actions[1].result is None


def test_cut_reasoning_is_closed_and_the_model_is_told():
    codec = codec_for("qwen3_6")
    trace = play(codec, [" so" * 99] * 2, max_new_tokens=9, max_turns=2)
    between = codec.decode(trace.token_ids[trace.turns[0].end : trace.turns[1].start])
    assert between.startswith("\n</think>\n\n<|im_end|>\n<|im_start|>user\nYour reply was cut off")
    assert not indices(trace, "turn_end") + indices(trace, "think_end")


def test_long_output_keeps_head_and_tail():
    tools = echo_by(lambda text: ToolResult(output="head" + "x" * 99 + "tail"))
    result = play(codec_for(), [ECHO, FINISH], tools, max_output_chars=8).turns[0].actions[0].result
    assert result.output == "head\n[... 99 characters left out ...]\ntail"


@pytest.mark.parametrize("blocking", [False, True])
def test_only_blocking_tools_run_in_a_thread(blocking):
    tools = echo_by(lambda text: ToolResult(output=threading.current_thread().name))
    trace = play(codec_for(), [ECHO, FINISH], tools, blocking=blocking)
    assert (trace.turns[0].actions[0].result.output != "MainThread") == blocking


def test_a_failing_tool_is_no_outcome():
    def fail(text):
        raise InfrastructureError("gone")

    with pytest.raises(InfrastructureError):
        play(codec_for(), [ECHO], echo_by(fail))


def test_without_tools_the_first_reply_is_the_answer():
    trace = play(codec_for(), ["Paris."], tools=[])
    assert (trace.stop_reason, trace.turns[0].content, trace.turns[0].feedback) == ("finished", "Paris.", None)
    assert play(codec_for(), [" so" * 9], tools=[], max_new_tokens=3).stop_reason == "token_limit"


def test_seeds_differ_by_each_part():
    seeds = {trace_seed(seed, name, attempt) for seed in (1, 11) for name in ("1", "11") for attempt in (1, 11)}
    assert len(seeds) == 8 and all(0 <= seed < 2**63 for seed in seeds)
