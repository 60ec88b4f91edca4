"""Minimal pairs: a behaviour as a bank of preferred and dispreferred texts."""

from tasks.pairs.bank import Pair, held_out, neutral_text, read_pairs
from tasks.pairs.generators import GENERATORS

__all__ = ["GENERATORS", "Pair", "held_out", "neutral_text", "read_pairs"]
