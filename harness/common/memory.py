"""How much host memory this process may still take, and giving back what it has freed."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file", "file_mapped")),
    "cgroup": (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file", "total_mapped_file"),
    ),
}
"""For each version: the files of its limits and of its usage, and the keys of cached files in memory.stat."""
WORKING_BYTES = 200_000_000
"""Kept free on a CPU for a step's temporaries and the kernels' own buffers."""
TRIM_BYTES = 16 << 20


def available_memory(proc: Path = Path("/proc/self")) -> int:
    """The least of what the host has free, what its container or Slurm job has left, and what `ulimit` allows."""
    return max(min([psutil.virtual_memory().available, *_left_by_ulimit(), *_left_by_cgroups(proc)]), 0)


def spare_memory() -> int:
    """What an engine on a CPU may share out: half to its cache, and up to a third to packed copies of its weights."""
    return max(available_memory() - WORKING_BYTES, 0)


def _left_by_ulimit() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in {psutil.RLIMIT_AS: used.vms, psutil.RLIMIT_DATA: used.data}.items():
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def _left_by_cgroups(proc: Path) -> Iterator[int]:
    for version, folder in _cgroups(proc) if psutil.LINUX else ():
        limits, usage, keys = CGROUP_FILES[version]
        for limit in limits:
            # A group may lack the memory controller, and one without a limit says "max".
            with suppress(OSError, ValueError):
                cap, used = (int((folder / name).read_text()) for name in (limit, usage))
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                active, inactive, mapped = (int(stat.get(key, 0)) for key in keys)
                # The kernel drops cached files before it kills. Mapped ones, such as the weights, are needed.
                yield cap - used + max(active + inactive - mapped, 0)


def _cgroups(proc: Path) -> Iterator[tuple[str, Path]]:
    """The process's group and those above it: Slurm limits the job, and runs each task in a group beneath."""
    if not (proc / "cgroup").exists():
        return
    entries = (line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines())
    groups = {name: Path(group) for _, names, group in entries for name in names.split(",")}
    for line in (proc / "mountinfo").read_text().splitlines():
        _, _, _, root, mounted_at, *_, version, _, options = line.split(" ")
        limits_memory = version == "cgroup2" or (version == "cgroup" and "memory" in options.split(","))
        if limits_memory and (own := groups.get("" if version == "cgroup2" else "memory")):
            for group in (own, *own.parents):
                if group.is_relative_to(root):
                    yield version, mounted_at / group.relative_to(root)


class HeapTrimmer:
    """Hands freed memory back to the system, which glibc does by itself only at the end of its heap.

    A growing context needs ever larger temporaries, and the holes that they leave are too small for the next.
    """

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if psutil.LINUX else None
        self._process = psutil.Process()
        self._usual: int | None = None

    def step(self) -> None:
        if not self._trim:
            return
        resident = self._process.memory_info().rss
        if self._usual is None:
            self._usual = resident  # one step after a trim, so that what every step needs is not handed back again
        elif resident > self._usual + TRIM_BYTES:
            self._trim(0)
            self._usual = None
