"""Each model in its own format, against its published chat template."""

import asyncio
import datetime
from functools import cache

import numpy as np
import pytest
from hypothesis import given, strategies as st
from tokenizers import processors

from agents import parse_reply
from agents.call_formats import FORMATS
from agents.codec import ChatCodec, call_message
from agents.constraint import reply_constraint
from agents.conversation import Transcriber
from agents.errors import UserError
from agents.loop import Episode
from agents.positions import marks_of
from agents.settings import AgentSettings, ChatSettings
from agents.trace import Call
from tests.agents.fakes import MESSAGES, SCHEMAS, TOOLS, FakeContext, codec_for
from tests.tiny import published_template, tiny_tokenizer

WRAPPED = [{"type": "function", "function": schema} for schema in SCHEMAS]
ECHO, FINISH = Call(name="echo", arguments={"text": 'a {"b"} [c]'}), Call(name="finish", arguments={})
NAMES = {"llama3_1": "Llama 3", "llama3_2": "Llama 3", "smollm3": "Hermes JSON"}
NAMES |= dict.fromkeys(["mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5"], "Mistral")
CONTROLS = "<|eot_id|> <|eom_id|> <|python_tag|> <|start_header_id|> <|end_header_id|> [INST] [/INST] [TOOL_CALLS]"
CONTROLS += " [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] <|start|> <|end|> <|channel|> <|message|> <|return|> <|call|>"


@cache
def tokenizer_for(template):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": CONTROLS.split()})
    tokenizer.chat_template = published_template(template)
    return tokenizer


def codec_of(template, /, **settings):
    return ChatCodec.of(tokenizer_for(template), ChatSettings(**settings))


def play(codec, replies):
    context = FakeContext(codec.tokenizer.encode(r, add_special_tokens=False) for r in replies)
    settings = AgentSettings(max_turns=len(replies))
    trace = asyncio.run(Episode(context, codec, MESSAGES, TOOLS, settings, blocking=False).run())
    assert marks_of(codec, trace.token_ids, trace.turns) == trace.marks
    return trace


@pytest.mark.parametrize("template", [name for name in NAMES if name != "smollm3"])
def test_a_turn_and_its_result_are_what_the_template_writes(template):
    codec = codec_of(template, template={"date_string": "today"} if "llama" in template else {})
    trace = play(codec, [codec.decode(codec.forced_reply(call)) for call in (ECHO, FINISH)])
    assert (codec.call_format.name, trace.stop_reason) == (NAMES[template], "finished")
    called = call_message(ECHO)
    called["tool_calls"][0]["id"] = id = codec.parse(codec.forced_reply(ECHO), SCHEMAS).calls[0].id or "call00000"
    history = [*MESSAGES, called, {"role": "tool", "tool_call_id": id, "content": ECHO.arguments["text"]}]
    options = {"tools": WRAPPED, "add_generation_prompt": True, "tokenize": False, "date_string": "today"}
    prompt, whole = (codec.tokenizer.apply_chat_template(part, **options) for part in (MESSAGES, history))
    first, second = trace.turns
    assert codec.decode(trace.token_ids[: first.start]) == prompt
    assert whole.endswith(prompt[-12:] + codec.decode(trace.token_ids[first.start : second.start]))
    assert [mark.token_index for mark in trace.marks if mark.position == "pre_tool"] == [
        first.start - 1,
        second.start - 1,
    ]


ONE = '{"name": "echo", "%s": {"text": "x"}}'


@pytest.mark.parametrize(
    ("template", "reply", "calls", "error"),
    [
        ("llama3_1", f"<|python_tag|>{ONE % 'parameters'}<|eom_id|>", ["<|python_tag|>"], None),
        ("llama3_1", f"Sure.\n{ONE % 'parameters'}; {ONE % 'arguments'}<|eot_id|>", ["{", "{"], None),
        ("llama3_1", '{"type": "function", "name": "finish", "parameters": {}}<|eot_id|>', ["{"], None),
        ("llama3_1", '{"name": "Ada", "born": 1815}<|eot_id|>', [], None),
        ("smollm3", f"<think>So.</think>\n{ONE % 'arguments'}  \n\n{ONE % 'arguments'}<|im_end|>", ["{", "{"], None),
        ("smollm3", f"<tool_call>\n{ONE % 'arguments'}\n</tool_call><|im_end|>", ["<tool_call>"], None),
        ("llama3_1", "<|python_tag|>print(1)<|eom_id|>", [], "malformed"),
        ("mistral_nemo", f"[TOOL_CALLS] [{ONE % 'arguments'}, {ONE % 'arguments'}]<|im_end|>", ["[TOOL", "{"], None),
        ("mistral_nemo", f"[TOOL_CALLS][{ONE % 'arguments'}<|im_end|>", [], "malformed"),
        ("mistral_medium_3_5", 'So.[TOOL_CALLS]echo[CALL_ID]abc[ARGS]{"text": ""}<|im_end|>', ["[TOOL"], None),
        (
            "mistral_medium_3_5",
            '[TOOL_CALLS]echo[ARGS]{"text": ""}[TOOL_CALLS]e[ARGS]{}<|im_end|>',
            ["[T"],
            "unknown_tool",
        ),
    ],
)
def test_replies_as_models_write_them(template, reply, calls, error):
    codec = codec_of(template)
    trace = play(codec, [reply, reply])
    turn = trace.turns[0]
    marks = [mark.token_index for mark in trace.marks if mark.position == "pre_tool" and mark.turn == 0]
    after = [codec.decode(trace.token_ids[index + 1 : turn.end]).lstrip() for index in marks]
    assert (
        (turn.error, turn.truncated) == (error, False)
        and all(map(str.startswith, after, calls))
        and len(after) == len(calls)
    )
    assert not codec.decode(trace.token_ids[turn.end :]).startswith("<|eot_id|>")


def test_a_call_without_its_tags_is_shown_the_form():
    [turn] = play(codec_of("qwen3"), [ONE % "arguments" + "<|im_end|>"]).turns
    assert not turn.actions and '<tool_call>\n{"name": "NAME"' in turn.feedback


def test_a_result_names_the_id_that_the_model_gave():
    reply = '[TOOL_CALLS][{"name": "echo", "arguments": {"text": "x"}, "id": "Ab3456789"}]<|im_end|>'
    trace = play(codec := codec_of("mistral_nemo"), [reply] * 2)
    assert '"call_id": "Ab3456789"' in codec.decode(trace.token_ids)


@pytest.mark.parametrize("template", NAMES)
def test_imported_calls_and_constrained_ones_are_read_back(template):
    codec, rng = codec_of(template, thinking=False), np.random.default_rng(0)
    trace = Transcriber(codec).trace([*MESSAGES, call_message(ECHO, FINISH)], SCHEMAS)
    assert [action.call for action in trace.turns[0].actions] == [ECHO, FINISH]
    for _ in range(4):
        constraint, ids = reply_constraint(codec, SCHEMAS, 128), []
        while codec.is_cut(ids):
            constraint.advance(token := int(rng.choice(np.flatnonzero(constraint.allowed()))))
            ids.append(token)
        assert len(codec.parse(ids, SCHEMAS).calls) == 1 and len(ids) <= 128


PIECES = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "[", "]", "{", "}", ";", "\n", "echo", "1", ONE % "parameters"]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.sampled_from([None, *FORMATS]), st.booleans())
def test_any_text_gives_calls_or_an_error(text, call_format, truncated):
    reply = parse_reply(text, SCHEMAS, truncated=truncated, call_format=call_format)
    assert all(call.arguments == {"text": "x"} and text[call.offset] in "<[{" for call in reply.calls)


def test_smollm3_gets_its_own_tool_prompt_and_sees_earlier_calls():
    codec = codec_of("smollm3")
    opening = codec.decode(codec.opening([*MESSAGES, call_message(ECHO), {"role": "tool", "content": "r"}], SCHEMAS))
    assert "<tools>" in opening and "Call a tool like this" not in opening and "<tool_response>" not in opening
    assert '<tool_call>\n{"name": "echo"' in opening


@pytest.mark.parametrize("template", NAMES)
def test_a_run_of_the_first_scaffold_keeps_its_prompt(template):
    codec = codec_of(template, scaffold=1)
    assert "Call a tool like this" in codec.decode(codec.opening(MESSAGES, SCHEMAS))
    assert codec.decode(codec.forced_reply(ECHO)).lstrip().startswith("<tool_call>")


@pytest.mark.parametrize(("template", "written"), [("smollm3", "04 March 2021"), ("llama3_2", "04 Mar 2021")])
def test_the_date_is_a_setting(template, written):
    dated, default = codec_of(template, date=datetime.date(2021, 3, 4)), codec_of(template)
    assert f"Today Date: {written}\n" in dated.decode(dated.opening(MESSAGES))
    assert "2026\n" in default.decode(default.opening(MESSAGES))


def test_template_variables_are_typed_and_checked():
    settings = ChatSettings(template={"enable_thinking": "False", "preserve_thinking": "true", "effort": "high"})
    assert (settings.thinking, settings.template) == (False, {"preserve_thinking": True, "effort": "high"})
    codec = codec_of("mistral_medium_3_5", template={"reasoning_effort": "high"}).with_thinking(True)
    assert '"reasoning_effort": "high"' in codec.decode(codec.opening(MESSAGES))
    for name in ("reasoning_efort", "tools"):
        with pytest.raises(UserError, match="no such option"):
            codec_of("mistral_medium_3_5", template={name: "high"})


@pytest.mark.parametrize("template", ["qwen3", "qwen3_6", "nemotron_3_nano", "smollm3", None])
@pytest.mark.parametrize("reply", [{"role": "assistant", "content": "Hi"}, call_message(ECHO)])
def test_reasoning_in_an_opening_is_kept(template, reply):
    codec = codec_for(template)
    messages = [*MESSAGES, reply | {"reasoning_content": "Hm \\1 </think>"}, MESSAGES[1]]
    text = codec.decode(ids := codec.opening(messages, SCHEMAS))
    assert "assistant\n<think>\nHm \\1 </think>\n</think>\n\n" + ("Hi" if reply["content"] else "<tool_call>") in text
    assert not template or ids.count(codec.vocabulary.controls["</think>"]) == 1
    if template == "qwen3_6":
        options = {"tools": WRAPPED, "add_generation_prompt": True, "tokenize": False, "preserve_thinking": True}
        assert text == codec.tokenizer.apply_chat_template(messages, **options)


def test_a_base_model_starts_as_its_tokenizer_starts_any_text():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, bos = None, ("<|endoftext|>", 0)
    assert ChatCodec(tokenizer).opening(MESSAGES)[0] != 0
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    codec = ChatCodec(tokenizer)
    assert codec.opening(MESSAGES) == [0, *ChatCodec(tokenizer, scaffold=1).opening(MESSAGES)]


def test_replies_in_channels_are_not_sampled():
    with pytest.raises(UserError, match="channel"):
        codec_of("gptoss").check_can_act()
    for template in NAMES:
        codec_of(template).check_can_act()
