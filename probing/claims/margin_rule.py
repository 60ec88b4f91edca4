"""Which tokens a stored margin was summed over. Figures made by different rules cannot be compared."""

from typing import Literal

MarginRule = Literal["after_first_token", "every_token"]
EVERY_TOKEN: MarginRule = "every_token"
AFTER_FIRST_TOKEN: MarginRule = "after_first_token"
"""That of version 0.1.0, and so of any record that names none."""


def described(rule: MarginRule, start_token: str | None = None) -> str:
    if rule == AFTER_FIRST_TOKEN:
        return "first token not scored unless the tokenizer adds a start token, as in 0.1.0"
    return "every token scored" + f", after {start_token}" * bool(start_token)
