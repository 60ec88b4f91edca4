"""A fresh container for an instance, with the user's overrides of its image and limits."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from tasks.sandbox.container import Container
from tasks.sandbox.daemon import Daemon, Limits
from tasks.sandbox.images import Images
from tasks.sandbox.repository import Repository
from tasks.swebench_pro.instance import Problem
from tasks.swebench_pro.settings import SWEBenchSettings


class Sandboxes:
    def __init__(self, settings: SWEBenchSettings) -> None:
        self._settings = settings
        self.daemon = Daemon()
        self._images = Images(self.daemon.api, settings.remove_images)

    def plan(self, problems: Sequence[Problem]) -> None:
        self._images.plan([self._settings.image or problem.image for problem in problems])

    def limits(self, problem: Problem) -> Limits:
        return Limits(self._settings.cpus or problem.limits.cpus, self._settings.memory_mb or problem.limits.memory_mb)

    @contextmanager
    def image(self, problem: Problem) -> Iterator[str]:
        """Keep the instance's image on the daemon, and yield its id."""
        name = self._settings.image or problem.image
        image_id = self._images.acquire(name)
        try:
            yield image_id
        finally:
            self._images.release(name)

    @contextmanager
    def fresh(
        self, problem: Problem, env: Mapping[str, str], network: bool = False
    ) -> Iterator[tuple[Container, Repository]]:
        with self.image(problem) as image, ExitStack() as cleanup:
            container = self.daemon.start(image, self.limits(problem), env, network)
            cleanup.callback(container.remove)
            yield container, Repository(container, problem.base_commit, problem.source.starting_files())

    def close(self) -> None:
        self.daemon.close()
        self._images.close()
