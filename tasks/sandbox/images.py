"""Images: checked before a run, pulled ahead of need, and removed after use if asked."""

import math
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from agents.errors import InfrastructureError, UserError
from tasks.sandbox.container import docker_errors

AHEAD = 2
IDLE_IMAGES = 4
"""Kept although unused: their patches are about to be graded, or their next attempts to start."""
HUB_LOOKUPS = 10
"""Docker Hub counts a look-up against the user's pull allowance, so only the first images there are checked."""
REPORT_SECONDS = 10
CLOSE_SECONDS = 5
"""How long `close` waits for pulls under way. One that ends later removes its own image."""
PERMANENT = ("not found", "unknown", "denied", "unauthorized", "invalid reference", "no space left", "is closing")


def _transient(error: BaseException) -> bool:
    return isinstance(error, InfrastructureError) and not any(word in str(error).lower() for word in PERMANENT)


retried = retry(retry=retry_if_exception(_transient), stop=stop_after_attempt(4), wait=wait_exponential(), reraise=True)


def _say(line: str) -> None:
    """In one write, since `print` would let the lines of two pulls run into each other."""
    sys.stderr.write(f"{line}\n")


class Images:
    """With `remove`, images pulled here are deleted once idle. Those the daemon had before are never touched."""

    def __init__(self, api: Any, remove: bool = False) -> None:
        self._api, self._remove = api, remove
        self._queue: list[str] = []
        self._pulled: set[str] = set()
        """Entered before the pull, since one that fails or is given up here may still finish on the daemon."""
        self._idle: list[str] = []
        self._users: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._image_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._ahead = ThreadPoolExecutor(AHEAD)
        self._closed = False

    def plan(self, images: Sequence[str]) -> None:
        """Check that images, in the order of their use, can be had, and start pulling the first."""
        from docker.auth import INDEX_NAME, split_repo_name

        try:
            missing = [image for image in dict.fromkeys(images) if self._local_id(image) is None]
        except InfrastructureError as error:
            if "invalid reference" in str(error):
                raise UserError(f"an image's name is not valid. {error}") from error
            raise
        on_hub = [image for image in missing if split_repo_name(image)[0] == INDEX_NAME]
        unchecked = set(on_hub[HUB_LOOKUPS:])
        try:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(self._look_up, [image for image in missing if image not in unchecked]))
        except InfrastructureError as error:
            raise UserError(
                f"an image is neither on the Docker daemon nor to be had from its registry. {error}"
            ) from error
        self._queue = missing
        self._pull_ahead(0)

    def acquire(self, image: str) -> str:
        """Wait for an image and keep it until `release`. Returns its id."""
        with self._lock:
            self._users[image] += 1
            self._idle = [other for other in self._idle if other != image]
            if image in self._queue and not self._closed:
                self._pull_ahead(self._queue.index(image) + 1)
        try:
            return self._ensure(image)
        except BaseException:
            self.release(image)
            raise

    def release(self, image: str) -> None:
        with self._lock:
            self._users[image] -= 1
            if self._remove and not self._users[image] and image in self._pulled:
                self._idle.append(image)
            stale, self._idle = self._idle[:-IDLE_IMAGES], self._idle[-IDLE_IMAGES:]
        for other in stale:
            with self._image_locks[other]:
                if not self._users[other]:
                    self._delete(other)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            ours = list(self._pulled) if self._remove else []
        self._ahead.shutdown(wait=False, cancel_futures=True)
        deadline = time.monotonic() + CLOSE_SECONDS
        for image in ours:
            if self._image_locks[image].acquire(timeout=max(deadline - time.monotonic(), 0)):
                try:
                    self._delete(image)
                finally:
                    self._image_locks[image].release()

    def _pull_ahead(self, start: int) -> None:
        # A failure here is met again, and reported, by the trace that needs the image.
        for image in self._queue[start : start + AHEAD]:
            if image not in self._pulled:
                self._ahead.submit(self._ensure, image)

    def _ensure(self, image: str) -> str:
        with self._image_locks[image]:
            if found := self._local_id(image):
                return found
            try:
                self._pull(image)
                with docker_errors(f"inspect {image}"):
                    return str(self._api.inspect_image(image)["Id"])
            finally:
                if self._closed and self._remove and image in self._pulled:
                    self._delete(image)

    def _local_id(self, image: str) -> str | None:
        from docker.errors import ImageNotFound

        with docker_errors(f"inspect {image}"), suppress(ImageNotFound):
            return str(self._api.inspect_image(image)["Id"])
        return None

    @retried
    def _look_up(self, image: str) -> None:
        with docker_errors(f"find {image}"):
            self._api.inspect_distribution(image)

    @retried
    def _pull(self, image: str) -> None:
        with self._lock:
            if self._closed:
                raise InfrastructureError("the run is closing")
            self._pulled.add(image)
        _say(f"Pulling {image}")
        layers: dict[str, dict[str, int]] = {}
        reported = time.monotonic()
        with docker_errors(f"pull {image}"):
            for event in self._api.pull(image, stream=True, decode=True):
                # Past its last bytes the daemon finishes a pull regardless, perhaps after the image's removal.
                progress = event.get("progressDetail") or {}
                if self._closed and progress.get("current", 0) < progress.get("total", math.inf if progress else 0):
                    raise InfrastructureError("the run is closing")
                if "error" in event:
                    raise InfrastructureError(f"Docker failed to pull {image}: {event['error']}")
                if event.get("status") == "Downloading":
                    layers[event["id"]] = progress
                if time.monotonic() - reported > REPORT_SECONDS:
                    reported = time.monotonic()
                    done, total = (sum(layer.get(key, 0) for layer in layers.values()) for key in ("current", "total"))
                    _say(f"Pulling {image}: {done >> 20} of {total >> 20} MB")

    def _delete(self, image: str) -> None:
        # Docker refuses while a container of another run uses the image, which is as it should be.
        with suppress(InfrastructureError), docker_errors(f"remove {image}"):
            self._api.remove_image(image)
