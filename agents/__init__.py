"""The trace record, the chat codec, the reply parser and the turn loop."""

from agents.call_readers import ReplyError
from agents.parser import Reply, parse_reply

__all__ = ["Reply", "ReplyError", "parse_reply"]
