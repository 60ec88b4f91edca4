"""The two-way connection to a process in a container."""

import struct
import threading
import time
from contextlib import suppress
from socket import SHUT_RDWR
from typing import Any

STDOUT = 1
FRAME_HEADER = struct.Struct(">BxxxL")
SEND_SECONDS = 120


def socket_and_response(connection: Any) -> tuple[Any, Any]:
    """What the SDK keeps private of an attached connection: its socket, and the HTTP response that holds it open."""
    # Plain HTTP gives a read-only file around the socket; TLS and SSH give the socket itself.
    return getattr(connection, "_sock", connection), connection._response  # noqa: SLF001


class Stream:
    """Docker's multiplexed stream, read against a deadline, which the SDK's own readers cannot do.

    The process must print nothing before it has been sent something: the SDK loses bytes that arrive together
    with the HTTP response.
    """

    def __init__(self, connection: Any) -> None:
        self._socket, self._response = socket_and_response(connection)
        self._buffer = bytearray()
        self._in_use = threading.Lock()

    def send(self, data: bytes) -> None:
        # A broken connection shows as EOFError at the next read.
        with self._in_use, suppress(OSError):
            self._socket.settimeout(SEND_SECONDS)
            self._socket.sendall(data)

    def receive(self, deadline: float) -> tuple[int, bytes]:
        """The next frame's channel and bytes. Raises EOFError, or TimeoutError at a `time.monotonic()` value."""
        self._fill(FRAME_HEADER.size, deadline)
        channel, size = FRAME_HEADER.unpack_from(self._buffer)
        end = FRAME_HEADER.size + size
        self._fill(end, deadline)
        data = bytes(self._buffer[FRAME_HEADER.size : end])
        del self._buffer[:end]
        return channel, data

    def _fill(self, size: int, deadline: float) -> None:
        while len(self._buffer) < size:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            try:
                with self._in_use:
                    self._socket.settimeout(left)
                    data = self._socket.recv(1 << 18)
            except TimeoutError:
                raise
            except OSError as error:
                raise EOFError from error
            if not data:
                raise EOFError
            self._buffer += data

    def close(self) -> None:
        """Safe from another thread than the reader's, which then gets EOFError."""
        with suppress(OSError):
            self._socket.shutdown(SHUT_RDWR)
        # The reader must wake first: if the descriptor were reused before that, it would wait on another socket.
        with self._in_use:
            self._response.close()
            self._socket.close()
