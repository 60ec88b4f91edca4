"""Rows of a dataset on the hub, with the commit that they came from."""

import re
from pathlib import Path
from typing import NamedTuple

from agents.errors import UserError
from tasks.rows import Located, numbered


class HubRows(NamedTuple):
    rows: Located
    commit: str | None
    """None for a copy in a folder."""


def hub_rows(dataset: str, config: str, split: str, revision: str | None) -> HubRows:
    """`dataset` is a name on the hub, or a folder that holds a copy of one."""
    import datasets

    try:
        rows = datasets.load_dataset(dataset, config, split=split, revision=revision)
    except Exception as error:  # The hub's failures share no base class.
        raise UserError(f"cannot load {dataset} ({config}, {split}): {error}. --data also takes a file.") from error
    # The cache's folder is named for the commit, also offline, where asking the hub would fail.
    folders = (Path(file["filename"]).parent.name for file in rows.cache_files)
    return HubRows(numbered(rows), next((name for name in folders if re.fullmatch("[0-9a-f]{40}", name)), None))
