"""One running container: scripts and files go in and out through Docker's API alone."""

import io
import tarfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from agents.errors import InfrastructureError
from tasks.sandbox.stream import STDOUT, Stream

SCRATCH = "/var/tmp/.sandbox"
"""The harness's own files in a container, out of the way of `rm -rf /tmp/*`."""
ANSWER_SECONDS = 120
STDERR_BYTES = 4000
FILE_TIME = 1_700_000_000
"""Of uploaded files: fixed, so that a replayed `ls -l` prints the same."""

# Process 1 lives while its stdin stays open and is written to within the lease ($1), so a container ends with its
# run however that dies. Nothing inside can kill process 1, and it uses builtins only: it answers when the container
# is out of processes or its programs are deleted. It wakes often because bash reaps orphans only between reads.
# Orders are one letter: kill all others, ping, or renew the lease.
KEEPER = """
trap '' HUP INT QUIT TERM USR1 USR2 ALRM
for ((idle = 0; idle < $1 * 2; idle++)); do
    read -rn1 -t 0.5 order || (($? > 128)) || exit
    case $order in
        k) kill -KILL -1; echo ;;
        p) echo ;;
    esac
    [[ -z $order ]] || idle=0
done
"""
# Waits to be spoken to (see Stream), and offers itself to the out-of-memory killer ahead of process 1.
PRELUDE = "read -r _ || exit; { echo 200 >/proc/self/oom_score_adj; } 2>/dev/null\n"


@contextmanager
def docker_errors(doing: str) -> Iterator[None]:
    from docker.errors import DockerException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (DockerException, HTTPError, OSError) as error:
        raise InfrastructureError(
            f"Docker failed to {doing}: {getattr(error, 'explanation', None) or error}"
        ) from error


@dataclass(frozen=True)
class Completed:
    code: int | None
    """None if the script ran out of time."""
    stdout: bytes
    stderr: str
    """Its end only."""
    overflowed: bool = False
    """`stdout` was cut at the limit."""

    @property
    def disk_full(self) -> bool:
        return "No space left on device" in self.stderr


class Container:
    """Made by `Daemon.start`. Methods raise InfrastructureError when the container or the daemon is gone."""

    def __init__(self, api: Any, container_id: str) -> None:
        self._api = api
        self.id = container_id
        self._keeper: Stream | None = None
        self._keeper_lock = threading.Lock()
        self.removed = False

    def start(self) -> None:
        with docker_errors("start a container"):
            self._keeper = Stream(self._api.attach_socket(self.id, {"stdin": 1, "stdout": 1, "stream": 1}))
            self._api.start(self.id)
        self.check()

    def check(self) -> None:
        """Tell a command that failed from a sandbox that did: raises only for the latter."""
        self._order(b"p")

    def kill_processes(self) -> None:
        self._order(b"k")

    def renew(self) -> None:
        # A held lock means that an order is on its way, which renews the lease too.
        if self._keeper and self._keeper_lock.acquire(blocking=False):
            self._keeper.send(b"r")
            self._keeper_lock.release()

    def _order(self, order: bytes) -> None:
        assert self._keeper
        with self._keeper_lock:
            self._keeper.send(order)
            try:
                self._keeper.receive(time.monotonic() + ANSWER_SECONDS)
            except (EOFError, TimeoutError) as error:
                raise InfrastructureError("the container stopped, or the Docker daemon was lost") from error

    def spawn(self, script: str, *arguments: str, env: Mapping[str, str] | None = None) -> tuple[str, Stream]:
        """Start a bash script; returns Docker's id for the process and its stdin and output."""
        command = ["bash", "-c", PRELUDE + script, "bash", *arguments]
        with docker_errors("start a process"):
            process = self._api.exec_create(self.id, command, stdin=True, environment=dict(env or {}))["Id"]
            stream = Stream(self._api.exec_start(process, socket=True))
        stream.send(b"\n")
        return process, stream

    def run(
        self,
        script: str,
        *arguments: str,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        seconds: float = 900,
        limit: int = 1 << 26,
    ) -> Completed:
        """Run a bash script and keep at most `limit` bytes of what it prints. Its stdin is never closed."""
        process, stream = self.spawn(script, *arguments, env=env)
        deadline, stdout, stderr, code = time.monotonic() + seconds, bytearray(), b"", None
        try:
            stream.send(stdin)
            while True:
                channel, data = stream.receive(deadline)
                if channel != STDOUT:
                    stderr = (stderr + data)[-STDERR_BYTES:]
                elif len(stdout) <= limit:
                    stdout += data
        except TimeoutError:
            self.kill_processes()
        except EOFError:
            self.check()
            code = self._exit_code(process)
        finally:
            stream.close()
        return Completed(code, bytes(stdout[:limit]), stderr.decode(errors="replace").strip(), len(stdout) > limit)

    def _exit_code(self, process: str) -> int:
        # The daemon may close the stream a moment before it records the exit.
        for _ in range(500):
            with docker_errors("read an exit code"):
                state = self._api.exec_inspect(process)
            if not state["Running"] and state["ExitCode"] is not None:
                return int(state["ExitCode"])
            time.sleep(0.02)
        raise InfrastructureError("the connection to a process in the container was lost")

    def require(self, doing: str, script: str, *arguments: str, stdin: bytes = b"") -> bytes:
        """Run a script that only a broken image or machine can fail, and return its output."""
        done = self.run(script, *arguments, stdin=stdin)
        if done.code != 0:
            reason = "it ran out of time" if done.code is None else done.stderr or f"exit code {done.code}"
            raise InfrastructureError(f"could not {doing}: {reason}")
        return done.stdout

    def upload(self, files: Mapping[str, bytes]) -> None:
        """Write files at absolute paths. Those that start with `#!` are executable."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, data in files.items():
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.size, entry.mtime, entry.mode = len(data), FILE_TIME, 0o755 if data[:2] == b"#!" else 0o644
                tar.addfile(entry, io.BytesIO(data))
        with docker_errors("copy files into a container"):
            self._api.put_archive(self.id, "/", archive.getvalue())

    def remove(self) -> None:
        """Safe to call again, and from any thread."""
        if self.removed:
            return
        # If the daemon cannot be reached, the closed stream or the lease ends the container. The wait covers a
        # removal that is under way already.
        with suppress(InfrastructureError):
            try:
                with docker_errors("remove a container"):
                    self._api.remove_container(self.id, force=True, v=True)
            except InfrastructureError:
                with docker_errors("remove a container"):
                    self._api.wait(self.id, timeout=30, condition="removed")
        self.removed = True
        if self._keeper:
            self._keeper.close()
