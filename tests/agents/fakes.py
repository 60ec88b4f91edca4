"""A context without a model, and the tools and codecs that the agents' tests share."""

from functools import cache

from agents.codec import ChatCodec
from agents.tools import Tool
from agents.trace import ToolResult
from tests.tiny import tiny_tokenizer

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say héllo."}]
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [
    Tool("echo", "Repeat.", TEXT, lambda text: ToolResult(output=text)),
    Tool("finish", "Stop.", {"type": "object", "properties": {}}, lambda: ToolResult(output="", final=True)),
]
SCHEMAS = [tool.schema for tool in TOOLS]


@cache
def codec_for(template=None, **options):
    return ChatCodec(tiny_tokenizer(template), options)


class FakeContext:
    """Replies with given ids, and refuses to capture a row that was not held in time."""

    def __init__(self, replies=()):
        self.replies = iter(replies)
        self.tokens = []
        self.held, self.captured = set(), set()
        self.computed = self.most_held = 0

    def append(self, ids, hold=()):
        self.tokens += ids
        assert all(self.computed <= index < len(self.tokens) for index in hold)
        self.held.update(hold)

    async def sample(self, sampling):
        reply = next(self.replies)[: sampling.max_tokens]
        for token in reply:
            self.computed = len(self.tokens)
            if sampling.watch(len(self.tokens), token):
                self.held.add(len(self.tokens) - 1)
            self.tokens.append(token)
        return reply

    async def capture(self, indices):
        assert set(indices) <= self.held
        self.most_held = max(self.most_held, len(self.held))
        self.captured.update(indices)
        self.held = set()
