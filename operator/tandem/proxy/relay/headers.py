"""Which headers cross a hop. The parser has already refused any that hold a line break."""

from typing import Final

Headers = dict[bytes, bytes]  # names in lower case; a repeated header's values are joined with commas

JSON: Final = b"content-type: application/json\r\n"

HOP_BY_HOP: Final = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade content-length host expect http2-settings".split()
)


def announces_body(headers: Headers) -> bool:
    return b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > 0


def lines(headers: Headers) -> bytes:
    return b"".join([b"%b: %b\r\n" % item for item in headers.items()])


def crossing(headers: Headers, dropped: frozenset[bytes]) -> bytes:
    """The header lines to send on: all but `dropped` and those that `Connection` names."""
    if b"connection" in headers and (named := headers[b"connection"]) != b"keep-alive":
        dropped |= {name.strip() for name in named.lower().split(b",")}
    return b"".join([b"%b: %b\r\n" % (name, value) for name, value in headers.items() if name not in dropped])
