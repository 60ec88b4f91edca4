"""Grading a patch in a fresh container, once the instance's gold patch is known to pass there."""

import os
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from agents.errors import InfrastructureError
from tasks.base import Labels
from tasks.sandbox.patch import Patch
from tasks.swebench_pro.instance import Problem, Verifier
from tasks.swebench_pro.sandboxes import Sandboxes
from tasks.swebench_pro.settings import SWEBenchSettings

# Into a file, so that a server the tests leave running cannot hold the stream open.
LOGGED = 'cd "$1" && bash -c "$2" </dev/null >/var/tmp/verifier.log 2>&1; tail -c 2000 /var/tmp/verifier.log'


class Grader:
    def __init__(self, sandboxes: Sandboxes, settings: SWEBenchSettings) -> None:
        self._sandboxes, self._network = sandboxes, settings.grader_network
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._passed = (settings.cache or user_cache / "rollprobe") / "gold_passes"
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._gold: dict[str, bool] = {}
        self._untouched: dict[str, bool] = {}

    def grade(self, problem: Problem, patch: Patch) -> Labels:
        verifier = problem.source.verifier()
        verifier = replace(verifier, network=verifier.network and self._network)
        with self._sandboxes.image(problem) as image:
            with self._locks[problem.id]:
                if problem.id not in self._gold:
                    self._gold[problem.id] = self._gold_passes(problem, verifier, image)
                sound = self._gold[problem.id]
                if not patch.data:
                    # Weak models hand in many empty patches, and all of an instance's get the same verdict.
                    if sound and problem.id not in self._untouched:
                        self._untouched[problem.id] = self._test(problem, b"", verifier)[1]
                    return {
                        "patch_generated": False,
                        "patch_applies": None,
                        "resolved": self._untouched.get(problem.id),
                    }
            applies, resolved, _ = self._test(problem, patch.data, verifier if sound else None)
        return {"patch_generated": True, "patch_applies": applies, "resolved": resolved if sound else None}

    def _gold_passes(self, problem: Problem, verifier: Verifier, image: str) -> bool:
        """A pass is kept on disk, under a hash of all it depends on. A failure may be a passing one, such as a
        network outage, so the next run checks again."""
        gold = Patch.of(problem.source.gold_patch()).data
        inputs = image, self._sandboxes.limits(problem), problem.base_commit, problem.source.starting_files()
        note = self._passed / sha256(repr((inputs, verifier, gold)).encode()).hexdigest()
        if note.exists():
            return True
        _, passes, log = self._test(problem, gold, verifier)
        if passes:
            # A read-only home costs time, not results.
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
        else:
            print(
                f"The gold patch of {problem.id} fails, so it gets no `resolved` label: {log[-300:]!r}", file=sys.stderr
            )
        return passes

    def _test(self, problem: Problem, patch: bytes, verifier: Verifier | None) -> tuple[bool, bool, str]:
        """Whether a patch applies, whether it then passes `verifier`, and the end of the log."""
        env, network = (verifier.env, verifier.network) if verifier else ({}, False)
        with self._sandboxes.fresh(problem, env, network) as (container, repository):
            if patch and not repository.apply(patch):
                return False, False, "the patch does not apply"
            if verifier is None:
                return True, False, ""
            container.upload(verifier.files)
            done = container.run(LOGGED, repository.path, verifier.script, seconds=verifier.seconds)
            if done.code is None:
                # The gold patch passes in this time, so it is the patch that hangs.
                return True, False, "the tests ran out of time"
            log = done.stdout.decode(errors="replace") + done.stderr
            resolved = problem.source.resolved(container, log)
            if not resolved and container.run("head -c 1048576 /dev/zero >/var/tmp/verifier.log").disk_full:
                raise InfrastructureError("the Docker daemon's disk filled while the tests ran")
            return True, resolved, log
