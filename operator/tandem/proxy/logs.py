"""Logs, as one JSON object a line. No line holds a body, a query or any header but the request id."""

import logging
import sys
import time

import msgspec


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": round(record.created, 3), "level": record.levelname.lower()}
        return msgspec.json.encode(line | {"message": super().format(record)}).decode()


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])


class _Access(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    time: float
    request_id: str
    route: str
    status: int
    ms: int
    upstream: str = ""
    error: str = ""


class AccessLog:
    """A line for each request. Lines are written in batches: a write costs a tenth of a whole request."""

    def __init__(self) -> None:
        self._lines: list[_Access] = []
        self._encoder = msgspec.json.Encoder()

    def add(
        self, request_id: bytes, route: str, status: int, seconds: float, upstream: str, error: str
    ) -> None:
        self._lines.append(
            _Access(time.time(), request_id.decode(), route, status, int(seconds * 1000), upstream, error)
        )

    def flush(self) -> None:
        if self._lines:
            lines, self._lines = self._lines, []
            try:
                sys.stdout.buffer.write(self._encoder.encode_lines(lines))
                sys.stdout.buffer.flush()
            except OSError:  # a full disk or a closed pipe must not stop the traffic
                return
