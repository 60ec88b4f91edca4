"""The connection to Docker, and the life of the containers started through it."""

import threading
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from agents.errors import InfrastructureError, UserError
from tasks.sandbox.container import KEEPER, Container, docker_errors

LABEL = "rollprobe.owner"
LEASE_SECONDS = 600
API_SECONDS = 300
MAX_PROCESSES = 4096
MIN_CPUS = 0.01
"""The smallest share that the kernel can enforce."""


@dataclass(frozen=True)
class Limits:
    cpus: float
    memory_mb: int
    processes: int = MAX_PROCESSES


class Daemon:
    """The daemon that `DOCKER_HOST` names, or the local one. `close` removes every container it started."""

    def __init__(self, lease_seconds: int = LEASE_SECONDS) -> None:
        import docker

        try:
            with docker_errors("answer"):
                self.api = docker.from_env(timeout=API_SECONDS, max_pool_size=1024).api
                info = self.api.info()
        except InfrastructureError as error:
            raise UserError(
                f"no Docker daemon can be reached: start one, or set DOCKER_HOST to a remote one. {error}"
            ) from error
        self.owner = uuid.uuid4().hex
        self._cpus, self._lease = info["NCPU"], lease_seconds
        self._containers: list[Container] = []
        self._starting = 0
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._reap(datetime.fromisoformat(info["SystemTime"]).timestamp())
        threading.Thread(target=self._renew_leases, daemon=True).start()

    def start(
        self, image: str, limits: Limits, env: Mapping[str, str] | None = None, network: bool = False
    ) -> Container:
        with self._changed:
            if self._closed.is_set():
                raise InfrastructureError("the run is closing")
            self._starting += 1
        try:
            container = Container(self.api, self._create(image, limits, env or {}, network))
            with self._changed:
                self._containers = [other for other in self._containers if not other.removed] + [container]
            try:
                container.start()
            except BaseException:
                container.remove()
                raise
            return container
        finally:
            with self._changed:
                self._starting -= 1
                self._changed.notify_all()

    def _create(self, image: str, limits: Limits, env: Mapping[str, str], network: bool) -> str:
        host = self.api.create_host_config(
            auto_remove=True,
            init=False,
            network_mode="bridge" if network else "none",
            nano_cpus=int(min(limits.cpus, self._cpus) * 1e9),
            mem_limit=limits.memory_mb << 20,
            memswap_limit=limits.memory_mb << 20,
            pids_limit=limits.processes,
            security_opt=["no-new-privileges"],
            cap_drop=["NET_RAW", "MKNOD"],
            log_config={"type": "none"},
        )
        with docker_errors(f"create a container of {image}"):
            created = self.api.create_container(
                image,
                entrypoint=["bash", "-c", KEEPER, "keeper"],
                command=[str(self._lease)],
                stdin_open=True,
                # The default, the container's id, differs between replays and does not resolve without a network.
                hostname="localhost",
                environment=dict(env),
                labels={LABEL: self.owner},
                healthcheck={"test": ["NONE"]},
                host_config=host,
                # Otherwise the SDK copies the user's proxy addresses, passwords included, into the environment.
                use_config_proxy=False,
            )
        return str(created["Id"])

    def _renew_leases(self) -> None:
        while not self._closed.wait(self._lease / 10):
            for container in self._containers:
                container.renew()

    def _reap(self, now: float) -> None:
        """Remove what a crash left stopped or never started. Running containers end by themselves, and one that
        is younger than a lease may be about to be started by another run."""
        with docker_errors("list containers"):
            idle = self.api.containers(all=True, filters={"label": LABEL, "status": ["created", "exited", "dead"]})
        for found in idle:
            if found["State"] != "created" or now - found["Created"] > LEASE_SECONDS:
                with suppress(InfrastructureError), docker_errors("remove a container"):
                    self.api.remove_container(found["Id"], v=True)

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.wait_for(lambda: not self._starting)
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(Container.remove, self._containers))
