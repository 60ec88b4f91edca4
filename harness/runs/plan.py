"""The traces that a command asks for: their ids, and their share in a shard.

Ids are names. What they are made from is stored with each trace, and is never read back from them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from agents.errors import UserError
from harness.common.records import digest
from harness.runs.settings import ShardSettings


class PlannedTrace(NamedTuple):
    instance_id: str
    input_hash: str
    """Of all that goes into the trace besides the run's settings."""


def id_prefix(instance_id: str) -> str:
    """What the ids of an instance's traces start with. The hash keeps apart ids that differ in case or punctuation."""
    readable = re.sub(r"[^a-z0-9]+", "_", instance_id.lower())[:48]
    return f"{readable}-{digest(instance_id)}-"


def trace_id(instance_id: str, attempt: int) -> str:
    """An id that is also a safe file name."""
    return f"{id_prefix(instance_id)}{attempt}"


def arm_ids(parent_id: str, parent_tokens: Sequence[int], arms: Iterable[tuple[str, float]]) -> list[str]:
    """For each name and alpha. Runs share trace ids, so these also hold a hash of the parent's tokens."""
    tokens = digest(parent_tokens)
    return [f"{parent_id}-{name}-{digest([tokens, alpha])}" for name, alpha in arms]


def by_instance(instance_ids: Mapping[str, str]) -> list[list[str]]:
    """The ids of each instance's traces, from the instance of each trace."""
    instances = defaultdict(list)
    for id, instance_id in instance_ids.items():
        instances[instance_id].append(id)
    return list(instances.values())


def in_shard(plan: Mapping[str, PlannedTrace], settings: ShardSettings) -> dict[str, str]:
    """The input hash of each trace of the shard, or of all if there is none.

    Instances are dealt out in turn, each with all its traces, so a higher limit only adds to a shard.
    """
    if settings.shard is None:
        return {id: planned.input_hash for id, planned in plan.items()}
    index, count = settings.shard_numbers
    instances = by_instance({id: planned.instance_id for id, planned in plan.items()})
    if index >= len(instances):
        raise UserError(f"the shard {settings.shard} is empty: there are only {len(instances)} instances")
    return {id: plan[id].input_hash for ids in instances[index::count] for id in ids}
