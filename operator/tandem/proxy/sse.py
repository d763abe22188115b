"""Server-sent events, with lines that end in LF or CRLF. No other module knows how they are framed.

| Who needs | Uses | Cost |
| --- | --- | --- |
| Each event, whole | `Splitter` | One search, if a piece is one event |
| The data of each event | `Framer` | Splits and copies every byte |
| Only to follow a stream that is passed on as it comes | `Follower` | One search of each piece |
"""

import re
from typing import Final

_BLANK_LINE: Final = re.compile(rb"\r?\n\r?\n")
_LONGEST_BLANK_LINE: Final = 4
TAIL_BYTES: Final = 1024
COMMENT: Final = b": keep-alive\n\n"
CONTENT_TYPE: Final = b"content-type: text/event-stream\r\ncache-control: no-cache\r\n"
_COMMENT_LINE: Final = re.compile(rb"^:.*", re.MULTILINE)
_DATA_LINE: Final = re.compile(rb"^data:", re.MULTILINE)
_SHORT_EVENT: Final = 64  # bytes. `[DONE]` is one, and may follow the event that says how the stream ended

_ERROR: Final = re.compile(rb'^(?:data: ?)?\{"error"|"type": ?"(?:error|response\.failed)"', re.MULTILINE)
_CLIENT_ERROR: Final = re.compile(rb'"code": ?(4\d\d)')
# An engine's HTTP server sends these whether or not the engine behind it works.
_PREAMBLE: Final = re.compile(
    rb'"delta": ?\{"role": ?"assistant"(?:, ?"content": ?(?:""|null))?\}'
    rb'|"type": ?"(?:response\.(?:created|in_progress)|message_start)"'
)


class Splitter:
    """Turns pieces of a stream, cut anywhere, into whole events, each with its blank line."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, piece: bytes) -> list[bytes]:
        if not self._pending and 0 < piece.find(b"\n") == len(piece) - 2 and piece.endswith(b"\n\n"):
            return [piece]
        searched = max(len(self._pending) - _LONGEST_BLANK_LINE + 1, 0)
        self._pending += piece
        found, start = [], 0
        for blank in _BLANK_LINE.finditer(self._pending, searched):
            found.append(bytes(self._pending[start : blank.end()]))
            start = blank.end()
        del self._pending[:start]
        return found

    @property
    def pending_bytes(self) -> int:
        return len(self._pending)

    def rest(self) -> bytes:
        return bytes(self._pending)


class Framer:
    """Turns pieces of a stream, cut anywhere, into the data of whole events."""

    def __init__(self) -> None:
        self._splitter = Splitter()

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of the events that end in this piece. Comments, and events with no data, give nothing."""
        return [data_of(event) for event in self._splitter.feed(piece) if _DATA_LINE.search(event)]


class Follower:
    """Counts a stream's JSON events and remembers how it ends, without taking it apart."""

    def __init__(self) -> None:
        self._tail = b""

    def feed(self, piece: bytes) -> int:
        """How many JSON events end in this piece."""
        if len(piece) > _SHORT_EVENT and piece.startswith(b"data:"):  # nearly always: a token's event
            self._tail = piece
            return piece.count(b"}\n\n") or piece.count(b"}\r\n\r\n")
        tail = self._tail
        self._tail = tail[-TAIL_BYTES:] + piece
        if self._tail.startswith(b":") or b"\n:" in self._tail:  # a comment may end as JSON does
            return _count_events(self._tail) - _count_events(tail[-TAIL_BYTES:])
        # An event's end may have begun in the last piece.
        return (tail[-2:] + piece).count(b"}\n\n") or (tail[-4:] + piece).count(b"}\r\n\r\n")

    @property
    def is_between_events(self) -> bool:
        return not self._tail or self._tail.endswith((b"\n\n", b"\n\r\n"))

    @property
    def tail(self) -> bytes:
        return self._tail

    def ended_with(self, last_event: bytes) -> bool:
        return last_event in self._tail

    def ended_with_error(self) -> bool:
        return is_error(self._tail)

    def append(self, data: bytes, name: bytes = b"") -> bytes:
        """The bytes that add an event to the stream, also where that broke off in the middle of one."""
        return (b"" if self.is_between_events else b"\n\n") + event(data, name)


def _count_events(text: bytes) -> int:
    text = _COMMENT_LINE.sub(b":", text)
    return text.count(b"}\n\n") + text.count(b"}\r\n\r\n")


def data_of(event: bytes) -> bytes:
    if event.startswith(b"data: ") and event.find(b"\n") == len(event) - 2 and event.endswith(b"}\n\n"):
        return event[6:-2]
    return b"\n".join(
        [line[5:].removeprefix(b" ") for line in event.splitlines() if line.startswith(b"data:")]
    )


def event(data: bytes, name: bytes = b"") -> bytes:
    """`data` is one line."""
    return b"%bdata: %b\n\n" % (b"event: %b\n" % name if name else b"", data)


def is_preamble(data: bytes) -> bool:
    return bool(_PREAMBLE.search(data))


def is_error(data: bytes) -> bool:
    return bool(_ERROR.search(data))


def status_of(error: bytes) -> int:
    code = _CLIENT_ERROR.search(error)
    return int(code[1]) if code else 500


def is_engine_error(data: bytes) -> bool:
    return is_error(data) and status_of(data) >= 500
