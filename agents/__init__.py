"""The trace record, the chat codec, the reply parser and the turn loop."""

from agents.parser import Reply, parse_reply
from agents.syntax import ReplyError

__all__ = ["Reply", "ReplyError", "parse_reply"]
