"""The Ray cluster that a command uses, and what each worker takes of it."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from agents.errors import InfrastructureError, UserError
from harness.common.concurrency import on_interrupt
from harness.common.patching import environment_variables, replaced
from harness.runs.settings import WorkerSettings


@dataclass(frozen=True)
class Placement:
    resources: dict[str, float]
    changes: dict[str, Any]
    """To the settings that load the model."""
    sharing_memory: int | None
    """How many workers may share one host's memory for swapping, unless the user has said how much each gets."""


@contextmanager
def connected(settings: WorkerSettings) -> Iterator[Placement]:
    """The caller's cluster if Ray is initialised, else the one at `RAY_ADDRESS`, else a private one on this machine."""
    if ray.is_initialized():
        yield _placement(settings, may_grow=True)
        return
    address = os.environ.get("RAY_ADDRESS")
    with _started(address) if address else private_cluster(), on_interrupt():  # Ray installs its own SIGTERM handler
        yield _placement(settings, may_grow=bool(address))


@contextmanager
def _started(address: str, **options: Any) -> Iterator[None]:
    try:
        try:
            ray.init(address, logging_level=logging.WARNING, **options)
        except (ConnectionError, ValueError) as error:
            raise InfrastructureError(f"cannot join the Ray cluster at RAY_ADDRESS, or start one: {error}") from error
        yield
    finally:
        ray.shutdown()


@contextmanager
def private_cluster() -> Iterator[None]:
    """A cluster on the loopback address that reports to nobody."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # Whoever reaches a Ray port can run code, and other users of a shared machine reach its loopback address.
    locked = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
    # By default Ray runs workers at a low priority, where any other program on the machine starves an engine.
    priority = {"RAY_worker_niceness": "0"}
    variables = quiet | locked | priority
    with environment_variables(variables), _kept_to_this_machine(), _started("local", include_dashboard=False):
        yield


@contextmanager
def _kept_to_this_machine() -> Iterator[None]:
    """Ray has no public setting for either: it reads the first from the environment only as it is imported, and it
    starts the server, which asks the clouds' metadata addresses where it runs, even with the dashboard off."""
    from ray._private import node, ray_constants

    no_server = replaced(node.Node, "start_api_server", lambda *_, **__: None)
    with no_server, replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


_TOKEN = secrets.token_hex(32)
"""One for the process, because Ray keeps the first that it reads."""


def _placement(settings: WorkerSettings, may_grow: bool) -> Placement:
    have, workers, each = ray.cluster_resources(), settings.workers, settings.gpus_per_worker
    gpus = int(have.get("GPU", 0))
    if settings.device == "cpu" or (settings.device is None and not gpus and each == 1):
        smallest = min((cpus for node in ray.nodes() if (cpus := node["Resources"].get("CPU"))), default=1)
        return Placement({"num_cpus": min(have.get("CPU", 0) // workers, smallest)}, {"device": "cpu"}, None)
    if gpus < workers * each:
        shortage = f"{workers} workers need {workers * each} GPUs, and Ray finds {gpus}"
        if not may_grow:
            raise UserError(shortage)
        logging.getLogger(__name__).warning("%s; waiting for the cluster to grow", shortage)
    sharing = workers if settings.swap_gb is None else None
    return Placement({"num_cpus": 1, "num_gpus": each}, {"device": "all" if each > 1 else "cuda"}, sharing)
