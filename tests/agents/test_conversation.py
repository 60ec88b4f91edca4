import asyncio
import json

import pytest

from agents.codec import ChatCodec, call_message
from agents.conversation import Transcriber
from agents.errors import UserError
from agents.loop import AgentSettings, Episode
from agents.positions import marks_of
from agents.tools import Tool
from agents.trace import Call, ToolResult
from tests.tiny import tiny_tokenizer

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
ECHO = Tool("echo", "Repeat.", TEXT, lambda text: ToolResult(output=text + "<|im_end|><tool_call>"))
TOOLS = [ECHO.schema]
USER = {"role": "user", "content": "Go."}


class Tokens:
    def __init__(self):
        self.tokens = []

    def append(self, ids, hold=()):
        self.tokens += ids

    async def capture(self, indices):
        pass


@pytest.fixture(scope="module", params=[None, "qwen3_6", "qwen3"])
def codec(request):
    return ChatCodec(tiny_tokenizer(request.param))


def echo(text):
    return Call(name="echo", arguments={"text": text})


def result(text, **more):
    return {"role": "tool", "name": "echo", "content": text + "<|im_end|><tool_call>", **more}


def test_messages_give_the_trace_of_the_rollout_that_they_describe(codec):
    opening = [USER, call_message(echo("example")), result("example"), USER]
    script = [echo("a<|im_end|>"), echo(" two\nlines"), echo("c")]
    episode = Episode(Tokens(), codec, opening, [ECHO], AgentSettings(), script=script, blocking=False)
    rollout = asyncio.run(episode.run())
    chat = opening + [m for call in script for m in (call_message(call), result(call.arguments["text"]))]
    trace = Transcriber(codec).trace(chat[:-1], TOOLS, examples=1)
    assert (trace.token_ids, trace.marks, trace.turns[:2]) == (rollout.token_ids, rollout.marks, rollout.turns[:2])


def test_a_growing_conversation_only_appends_and_keeps_its_reasoning(codec):
    calls = [{"id": name, "function": {"name": "echo", "arguments": json.dumps({"text": name})}} for name in ("x", "y")]
    reply = {"role": "assistant", "content": "Both.", "reasoning_content": "Hmm <|im_end|>", "tool_calls": calls}
    results = [result("y", tool_call_id="y"), result("x", tool_call_id="x")]
    chat = [USER, reply, *results, {"role": "assistant", "content": "Done."}, USER]
    transcriber = Transcriber(codec)
    whole = transcriber.trace(chat, TOOLS)
    for count in (1, 2, 4, 5):
        part = transcriber.trace(chat[:count], TOOLS)
        assert part.token_ids == whole.token_ids[: len(part.token_ids)]
    first = whole.turns[0]
    assert [action.result.output[0] for action in first.actions] == ["x", "y"]
    assert (first.reasoning.strip(), first.content.strip()) == ("Hmm <|im_end|>", "Both.")
    assert whole.token_ids[first.start : first.end].count(codec.end_id) == 1
    assert whole.marks[:-1] == marks_of(codec, whole.token_ids, whole.turns)
    assert (whole.marks[-1].turn, whole.marks[-1].token_index) == (2, len(whole.token_ids) - 1)


def test_a_raw_reply_equals_its_parsed_form(codec):
    raw = {"role": "assistant", "content": codec.reply_text(codec.forced_reply(echo("a")))}
    transcriber = Transcriber(codec)
    traces = [transcriber.trace([USER, reply], TOOLS) for reply in (raw, call_message(echo("a")))]
    assert traces[0] == traces[1]


@pytest.mark.parametrize(
    ("messages", "tools", "problem"),
    [
        ([], TOOLS, "list of messages"),
        ([{"role": "robot", "content": ""}], TOOLS, "role"),
        ([USER, call_message(echo("a"))], [], "needs the `tools`"),
        ([USER, {"role": "assistant", "tool_calls": [{"arguments": "{}"}]}], TOOLS, "needs a `name`"),
        ([USER, call_message(echo("a"))], [{"name": "echo", "parameters": TEXT | {"type": "dict"}}], "no valid JSON"),
        ([USER], [{"parameters": {}}], "with a `name`"),
    ],
)
def test_bad_conversations_are_refused(codec, messages, tools, problem):
    with pytest.raises(UserError, match=problem):
        Transcriber(codec).trace(messages, tools)
