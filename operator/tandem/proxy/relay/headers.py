"""Which headers cross a hop. The parser has already refused any that hold a line break."""

from collections.abc import Collection

Headers = dict[bytes, bytes]  # names in lower case; a repeated header's values are joined with commas

JSON = b"content-type: application/json\r\n"

HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade content-length host expect http2-settings".split()
)


def lines(headers: Headers) -> bytes:
    return b"".join([b"%b: %b\r\n" % item for item in headers.items()])


def crossing(headers: Headers, dropped: Collection[bytes]) -> bytes:
    """The header lines to send on: all but `dropped` and those that `Connection` names."""
    if b"connection" in headers and (named := headers[b"connection"]) != b"keep-alive":
        dropped = {*dropped, *(name.strip() for name in named.lower().split(b","))}
    kept = b""
    for name in headers:
        if name not in dropped:
            kept += name + b": " + headers[name] + b"\r\n"
    return kept
