"""What a plain text is scored after: the token that began documents when the model was trained."""

from typing import Any

from agents.errors import UserError
from agents.vocabulary import added_start

END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "</s>", "<eos>", "[EOS]")
"""Chat tuning often points `bos_token` and `eos_token` at chat markers, and leaves only the spelling to go by."""


def start_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer itself puts before a text, or else its end-of-text token."""
    if added := added_start(tokenizer):
        return added
    eos, special, template = tokenizer.eos_token, tokenizer.get_added_vocab(), str(tokenizer.chat_template or "")
    if eos not in END_OF_TEXT and (known := [special[token] for token in END_OF_TEXT if token in special]):
        return known[:1]
    if eos in END_OF_TEXT or (eos and eos not in template and "eos_token" not in template):
        return [tokenizer.eos_token_id]
    why = f"its eos_token {eos} is a chat marker" if eos else "it has no eos_token"
    raise UserError(
        f"cannot tell which token began this model's documents: its tokenizer adds none, and {why}. "
        "Save a copy whose tokenizer has that token as bos_token, with add_bos_token=True"
    )


def text_ids(tokenizer: Any, text: str) -> list[int]:
    """With no special token, not even one that the text spells."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
