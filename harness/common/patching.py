"""Changing a library for a while, where it has no setting for what is needed."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Raises `AttributeError` if the library no longer has that name."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def environment_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Afterwards the whole environment is as it was, whatever else was set meanwhile."""
    original = os.environ.copy()
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
