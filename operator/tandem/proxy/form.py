"""Reading a multipart/form-data body, such as an upload of audio."""

import logging
from collections.abc import Callable
from typing import Any, Final

from tandem.engines.bounded_json import MAX_FIELDS
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.headers import Headers

_LONGEST_VALUE: Final = 1024

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # its warnings quote the body


def is_form(headers: Headers) -> bool:
    return headers.get(b"content-type", b"").lower().startswith(b"multipart/form-data")


def short_fields(headers: Headers, body: bytearray) -> dict[bytes, slice]:
    """Where each short value lies in the body, by its name. Nothing is copied."""
    # Most services never get a form, and the library and its imports would take 2 MB of each process.
    from python_multipart import MultipartParser
    from python_multipart.exceptions import FormParserError
    from python_multipart.multipart import parse_options_header

    _, options = parse_options_header(headers[b"content-type"])
    if not (boundary := options.get(b"boundary")):
        raise _invalid("its Content-Type names no boundary")
    parts = _Parts(parse_options_header)
    callbacks: Any = {name: getattr(parts, name) for name in dir(parts) if name.startswith("on_")}
    unchanged: Any = body  # the parser only reads it
    try:
        MultipartParser(boundary, callbacks).write(unchanged)
    except FormParserError as error:
        raise _invalid(str(error)) from None
    if not parts.has_ended:
        raise _invalid("it ends before its closing boundary")
    return parts.found


def _invalid(reason: str) -> HttpError:
    return HttpError(400, "invalid_form", f"The body is not valid multipart/form-data: {reason}.")


class _Parts:
    """The parser's callbacks. It gets the whole body at once, so offsets are the body's."""

    def __init__(self, parse_header: Callable[[bytes], tuple[bytes, dict[bytes, bytes]]]) -> None:
        self._parse_header = parse_header
        self.found: dict[bytes, slice] = {}
        self.has_ended = False
        self._count, self._header, self._name = 0, b"", b""

    def on_part_begin(self) -> None:
        self._count, self._name = self._count + 1, b""
        if self._count > MAX_FIELDS:
            raise HttpError(400, "too_many_fields", f"The form has more than {MAX_FIELDS} parts.")

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header = bytes(data[start:end]).lower()

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header == b"content-disposition":
            self._name = self._parse_header(bytes(data[start:end]))[1].get(b"name", b"")

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._name and end - start <= _LONGEST_VALUE:
            self.found[self._name] = slice(start, end)
        self._name = b""

    def on_end(self) -> None:
        self.has_ended = True
