"""The headers that name a prefill pod. A name is only ever looked up among the members, never dialled."""

from typing import Final
from urllib.parse import urlsplit

from tandem.proxy import header_names
from tandem.proxy.members import Member, Members
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.headers import Headers
from tandem.state import INFERENCE_PORT

UNKNOWN_PREFILL: Final = "unknown_prefill"
_MAX_TARGETS: Final = 16


def requested(headers: Headers) -> bytes | None:
    return headers.get(header_names.PREFILLER) or headers.get(header_names.PREFILLER_URL)


def parse(target: bytes) -> tuple[str, int] | None:
    try:
        text = target.strip().decode("ascii")
        url = urlsplit(text if "://" in text else f"http://{text}")
        plain = url.scheme == "http" and url.path in ("", "/") and not (url.query or url.fragment)
        if plain and url.hostname and "@" not in url.netloc:
            return url.hostname, INFERENCE_PORT if url.port is None else url.port
    except ValueError:
        pass
    return None


def names_the_pool(host: str, port: int, service: str) -> bool:
    """`NAME`, `NAME.NS`, `NAME.NS.svc`, and that with any cluster domain, all mean the pool's Service."""
    given, own = host.rstrip(".").split("."), service.split(".")
    known = min(len(given), len(own))
    whole = len(given) <= len(own) or own[-1] == "svc"
    return bool(service) and port == INFERENCE_PORT and whole and given[:known] == own[:known]


def unknown_prefill() -> HttpError:
    message = (
        "x-prefiller-host-port and x-prefiller-url must name this service's prefill Service, "
        "or HOST:PORT of a prefill pod that has the same KV key."
    )
    return HttpError(403, UNKNOWN_PREFILL, message)


def look_up(value: bytes, members: Members, service: str, kv_key: str | None) -> list[Member] | None:
    """The prefill members that a header names, or None if it names anything else.

    The pool's Service stands for any member, and gives none. A `kv_key` of None matches every key.
    """
    targets = value.split(b",")
    if len(targets) > _MAX_TARGETS:
        return None
    named = []
    for target in targets:
        member = members.by_address.get(target.decode("latin-1"))
        if member is None and (parsed := parse(target)):
            if names_the_pool(*parsed, service):
                continue
            member = members.find(*parsed)
        if member is None or member.state.role != "prefill":
            return None
        if kv_key is not None and member.state.kv_key != kv_key:
            return None
        named.append(member)
    return named
