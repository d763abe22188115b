"""Logs, as one JSON object a line. No line holds a body, a query or any header but the request id."""

import atexit
import logging
import os
import queue
import threading
from typing import Final

import msgspec

_MAX_PENDING_BYTES: Final = 4 << 20
_EXIT_WITHIN: Final = 1.0


class Output:
    """Writes to a file descriptor from a thread, so that a reader who stops cannot stop the traffic."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pending: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        # Each counter has one thread that writes it.
        self._given = self._taken = self._refused_lines = self._failed_lines = 0

    @property
    def dropped_lines(self) -> int:
        return self._refused_lines + self._failed_lines

    def write(self, lines: bytes) -> None:
        if self._given - self._taken > _MAX_PENDING_BYTES:
            self._refused_lines += lines.count(b"\n")
            return
        self._given += len(lines)
        self._pending.put(lines)
        if self._thread is None:
            self._thread = threading.Thread(target=self._keep_writing, daemon=True)
            self._thread.start()
            atexit.register(self._thread.join, _EXIT_WITHIN)
            atexit.register(self._pending.put, b"")

    def _keep_writing(self) -> None:
        while lines := self._pending.get():
            written = 0
            try:
                while written < len(lines):
                    written += os.write(self._descriptor, lines[written:])
            except OSError:  # a full disk, or a closed pipe
                self._failed_lines += lines.count(b"\n", written)
            self._taken += len(lines)


_STDOUT: Final = Output(1)
_STDERR: Final = Output(2)


def dropped_lines() -> int:
    return _STDOUT.dropped_lines + _STDERR.dropped_lines


class _JsonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = {"time": round(record.created, 3), "level": record.levelname.lower()}
        _STDERR.write(msgspec.json.encode(line | {"message": self.format(record)}) + b"\n")


def configure() -> None:
    logging.basicConfig(level=logging.INFO, handlers=[_JsonHandler()], format="%(message)s")


class AccessLine(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    time: float
    request_id: str
    route: str
    status: int
    ms: int
    upstream: str = ""
    error: str = ""
    # A router's.
    tenant: str = ""
    model: str = ""
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    estimated: bool = False  # the engine did not tell the counts
    prefill_pod: str = ""
    queue_ms: int | None = None
    prefill_ms: int | None = None
    transfer_ms: int | None = None
    first_token_ms: int | None = None
    trace_id: str = ""
    side: str = ""  # of a canary: the one that answered


class AccessLog:
    """A line for each request. Lines are written in batches: a write costs a tenth of a whole request."""

    def __init__(self) -> None:
        self._lines: list[AccessLine] = []
        self._encoder = msgspec.json.Encoder()

    def add(self, line: AccessLine) -> None:
        self._lines.append(line)

    def flush(self) -> None:
        if self._lines:
            lines, self._lines = self._lines, []
            _STDOUT.write(self._encoder.encode_lines(lines))
