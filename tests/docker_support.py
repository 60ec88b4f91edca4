"""Fixtures and helpers for tests against a real Docker daemon. `.ci/docker.sh` provides the daemon and the image."""

import shutil
import time
from contextlib import contextmanager
from functools import cache

import docker
import pytest

from tasks.sandbox.daemon import LABEL, Daemon, Limits
from tasks.swebench_pro import SWEBenchPro
from tasks.swebench_pro.v2 import EMBEDDED

IMAGE = "rollprobe-base:bookworm"
LIMITS = Limits(cpus=1, memory_mb=256)
PATIENCE = 120
"""Seconds for what should happen at once. Only a hang may reach it, however busy the machine is."""


@cache
def client():
    """None where no daemon answers."""
    try:
        return docker.from_env()
    except docker.errors.DockerException:
        return None


needs_docker = pytest.mark.skipif(client() is None, reason="no Docker daemon answers; .ci/docker.sh starts one")


def require_image():
    assert client().api.images(IMAGE), f"the daemon lacks {IMAGE}; .ci/docker.sh makes it"


@contextmanager
def running_daemon(**options):
    require_image()
    daemon = Daemon(**options)
    try:
        yield daemon
    finally:
        daemon.close()


@contextmanager
def prepared_task(cache_folder, **settings):
    """A ready SWEBenchPro on the local image, by default with the embedded tasks."""
    require_image()
    task = SWEBenchPro(SWEBenchPro.Settings(**{"image": IMAGE, "cache": cache_folder} | settings))
    try:
        task.prepare(task.instances())
        yield task
    finally:
        task.close()


def copy_task(folder, name="slug-separators", files=None):
    """Copy an embedded task into `folder`, replacing some of its files."""
    task = shutil.copytree(EMBEDDED / name, folder / name)
    for path, text in (files or {}).items():
        (task / path).write_text(text)
    return task


@contextmanager
def derived_image(script, files=None):
    """The base image after running a bash script in it, as an image id.

    It inherits our label, so any run that shares the daemon may reap a stopped container of it.
    """
    with running_daemon() as daemon:
        container = daemon.start(IMAGE, LIMITS)
        container.upload(files or {})
        container.require("build the image", script)
        image = daemon.api.commit(container.id)["Id"]
    try:
        yield image
    finally:
        client().images.remove(image, force=True)


def containers(image=None, owner=None):
    """Our containers, in any state. Other runs may share the daemon, so ask by image or by owner."""
    filters = {"label": f"{LABEL}={owner}" if owner else LABEL} | ({"ancestor": image} if image else {})
    return client().api.containers(all=True, filters=filters)


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value
