"""The one vector of a safetensors, NumPy or PyTorch file. A format is known by content, and no pickled code runs."""

import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open

from agents.errors import UserError

KEY = "direction"
"""The tensor that is read where a file holds several."""
NAMES_SHOWN = 8


class Vector(NamedTuple):
    values: np.ndarray
    """In float64."""
    metadata: Mapping[str, str]


def read_vector(path: Path) -> Vector:
    try:
        with path.open("rb") as file:
            head = file.read(64)
        array, metadata = _read(path, head)
    except UserError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # On damaged bytes, these libraries raise errors of every kind.
        raise UserError(f"{path} is damaged or cut short: {error!r:.200}") from error
    if array.dtype.kind not in "fiu":
        raise UserError(f"a direction is real numbers, but {path} holds {array.dtype}; save it as float32")
    if array.squeeze().ndim != 1:
        raise UserError(f"a direction is one vector, but {path} holds the shape {array.shape}; save one vector alone")
    return Vector(array.squeeze().astype(np.float64), metadata)


def _read(path: Path, head: bytes) -> tuple[np.ndarray, Mapping[str, str]]:
    # First, since the length that opens a safetensors file can begin with any byte.
    if head[4:9] == b"\0\0\0\0{":
        return _from_safetensors(path)
    if head.startswith(b"\x93NUMPY") or (head.startswith(b"PK") and _is_npz(path)):
        return _from_numpy(path), {}
    if head.startswith(b"PK"):
        return _from_torch(path), {}
    if head.startswith(b"\x80"):  # A bare pickle, as torch wrote before 1.6.
        raise _pickled(path)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, and not the file itself; run `git lfs pull`")
    raise UserError(f"{path} is {'not a safetensors, .npy or .pt file' if head else 'empty'}")


def _chosen(path: Path, names: Collection[str]) -> str:
    if not names:
        raise UserError(f"{path} holds no tensor")
    if len(names) > 1 and KEY not in names:
        listed = ", ".join(list(names)[:NAMES_SHOWN]) + ", ..." * (len(names) > NAMES_SHOWN)
        raise UserError(f"{path} holds {len(names)} tensors ({listed}); save one alone, or name it `{KEY}`")
    return KEY if KEY in names else next(iter(names))


def _from_safetensors(path: Path) -> tuple[np.ndarray, Mapping[str, str]]:
    with safe_open(path, "numpy") as file:
        name, metadata = _chosen(path, file.keys()), file.metadata() or {}
        # torch is slow to import, so it reads only the types that NumPy lacks.
        if file.get_slice(name).get_dtype() in ("F16", "F32", "F64"):
            return file.get_tensor(name), metadata
    with safe_open(path, "pt") as file:
        return _as_array(file.get_tensor(name)), metadata


def _is_npz(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def _from_numpy(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            found = np.load(file, allow_pickle=False)
            return found if isinstance(found, np.ndarray) else found[_chosen(path, found.files)]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise _pickled(path) from error


def _from_torch(path: Path) -> np.ndarray:
    import torch

    try:
        # An open file, since torch would take a path's ending for its format.
        with path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        raise _pickled(path) from error
    tensors = {name: leaf for name, leaf in _named(content) if isinstance(leaf, torch.Tensor)}
    return _as_array(tensors[_chosen(path, tensors)])


def _named(value: Any, *keys: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(item, *keys, key)
    else:
        yield ".".join(map(str, keys)), value


def _as_array(tensor: Any) -> np.ndarray:
    dense = tensor.detach().to_dense()
    return (dense.double() if dense.is_floating_point() else dense).numpy()


def _pickled(path: Path) -> UserError:
    return UserError(
        f"{path} holds pickled objects, which could run code and are never loaded; save the vector alone, "
        "with safetensors, torch.save(tensor) or numpy.save(array)"
    )
