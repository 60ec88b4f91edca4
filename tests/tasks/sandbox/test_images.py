"""Real pulls by the daemon, from a small registry that the test serves on the loopback address."""

import gzip
import io
import json
import os
import tarfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agents.errors import InfrastructureError, UserError
from tasks.sandbox.images import AHEAD, IDLE_IMAGES, Images
from tests.docker_support import IMAGE, PATIENCE, client, eventually, needs_docker

pytestmark = [needs_docker, pytest.mark.skipif("DOCKER_HOST" in os.environ, reason="the daemon must be local")]
MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
LARGE = 1 << 20


class Registry(BaseHTTPRequestHandler):
    def do_GET(self):
        name, server = self.path.rpartition("/")[2], self.server
        status, body = 200, server.content.get(name)
        if body is None:
            status, body = 404, b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        elif "/manifests/" in self.path and time_to_fail(server):
            status, body = 503, b""
        self.send_response(status)
        self.send_header("Content-Type", MANIFEST if status == 200 else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", digest(body))
        self.end_headers()
        if self.command == "GET" and len(body) > LARGE:
            self.trickle(body)
        elif self.command == "GET":
            self.wfile.write(body)

    def trickle(self, body):
        """Too slowly to end within a test's patience."""
        self.server.trickling.set()
        try:
            for start in range(0, len(body), 4096):
                self.wfile.write(body[start : start + 4096])
                time.sleep(0.05)
        except OSError:
            self.server.hung_up.set()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def time_to_fail(server):
    server.failures -= 1
    return server.failures >= 0


def digest(data):
    return f"sha256:{sha256(data).hexdigest()}"


def publish(server, size=0):
    tag, layer = uuid.uuid4().hex, io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        entry = tarfile.TarInfo(tag)
        entry.size = size
        tar.addfile(entry, io.BytesIO(os.urandom(size)))

    def blob(kind, data):
        server.content[digest(data)] = data
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": digest(data)}

    rootfs = {"type": "layers", "diff_ids": [digest(layer.getvalue())]}
    config = blob(
        "container.image.v1+json", json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs}).encode()
    )
    layers = [blob("image.rootfs.diff.tar.gzip", gzip.compress(layer.getvalue()))]
    manifest = json.dumps({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}).encode()
    server.content |= {tag: manifest, digest(manifest): manifest}
    return f"{server.name}:{tag}"


@pytest.fixture
def registry():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Registry)
    server.content, server.failures, server.name = {"": b"{}"}, 0, f"127.0.0.1:{server.server_port}/test"
    server.trickling, server.hung_up = threading.Event(), threading.Event()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    for tag in local(server):
        client().api.remove_image(tag, force=True)


def local(registry):
    """An image is listed without tags while its pull is finishing."""
    return {tag for image in client().api.images(registry.name) for tag in image["RepoTags"] or ()}


def test_images_are_pulled_ahead_and_only_those_pulled_are_removed(registry, capsys):
    names = [publish(registry) for _ in range(IDLE_IMAGES + 2)]
    images = Images(client().api, remove=True)
    images.plan([IMAGE, *names])
    assert eventually(lambda: local(registry) == set(names[:AHEAD]))
    for name in [IMAGE, *names]:
        assert images.acquire(name) == client().images.get(name).id
        images.release(name)
    assert local(registry) == set(names[-IDLE_IMAGES:])
    images.close()
    assert not local(registry) and client().images.list(IMAGE)
    assert capsys.readouterr().err.count(f"Pulling {names[0]}\n") == 1


def test_a_failed_pull_is_retried_and_the_image_kept(registry, capsys):
    name, registry.failures = publish(registry), 2
    images = Images(client().api)
    images.acquire(name)
    images.release(name)
    images.close()
    assert local(registry) == {name}
    assert capsys.readouterr().err.count("Pulling") > 1


@pytest.mark.parametrize("held_at", ["Pulling from", "Status: Downloaded"], ids=["start", "end"])
def test_a_pull_under_way_at_the_close_leaves_no_image(registry, monkeypatch, held_at):
    """The daemon does not wait for its events to be read, so it has the image while the reader is held up."""
    name, api, held, go = publish(registry), client().api, threading.Event(), threading.Event()

    def pull(*arguments, pull=api.pull, **options):
        for event in pull(*arguments, **options):
            if event["status"].startswith(held_at):
                held.set()
                go.wait(PATIENCE)
            yield event

    monkeypatch.setattr(api, "pull", pull)
    monkeypatch.setattr("tasks.sandbox.images.CLOSE_SECONDS", PATIENCE)
    images = Images(api, remove=True)
    images.plan([name])
    assert held.wait(PATIENCE) and eventually(lambda: local(registry))
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(images.close)
        assert eventually(lambda: images._closed)
        go.set()
        closing.result()
    assert not local(registry)


def test_a_pull_that_outlasts_the_close_removes_its_own_image(registry, monkeypatch):
    name, api, began, closed = publish(registry), client().api, threading.Event(), threading.Event()

    def pull(*arguments, pull=api.pull, **options):
        began.set()
        closed.wait(PATIENCE)
        return list(pull(*arguments, **options))

    monkeypatch.setattr(api, "pull", pull)
    monkeypatch.setattr("tasks.sandbox.images.CLOSE_SECONDS", 0)
    images = Images(api, remove=True)
    with ThreadPoolExecutor() as pool:
        pool.submit(images.acquire, name)
        assert began.wait(PATIENCE)
        images.close()
        closed.set()
    assert not local(registry)


def test_the_daemon_gives_up_a_download_at_the_close(registry):
    name, images = publish(registry, size=16 << 20), Images(client().api, remove=True)
    with ThreadPoolExecutor() as pool:
        acquiring = pool.submit(images.acquire, name)
        assert registry.trickling.wait(PATIENCE)
        images.close()
        assert registry.hung_up.wait(PATIENCE)
        assert "closing" in str(acquiring.exception())
    assert not local(registry)


def test_nothing_is_pulled_after_the_close(registry, capsys):
    images = Images(client().api, remove=True)
    images.close()
    with pytest.raises(InfrastructureError, match="closing"):
        images.acquire(publish(registry))
    assert "Pulling" not in capsys.readouterr().err


def test_a_malformed_name_is_the_users_error(registry):
    with pytest.raises(UserError, match="name is not valid"):
        Images(client().api).plan([f"{registry.name}/UPPER::x"])


def test_a_missing_image_is_reported_before_anything_is_pulled(registry):
    with pytest.raises(UserError, match="test:absent"):
        Images(client().api).plan([publish(registry), f"{registry.name}:absent"])
    assert not local(registry)
