"""Randomness that belongs to a trace."""

import hashlib
import json


def trace_seed(seed: int, instance_id: str, attempt: int) -> int:
    """A seed in [0, 2**63) that is the same in every process, whatever else the run holds."""
    digest = hashlib.sha256(json.dumps([seed, instance_id, attempt]).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1
