"""Rules for `expose`. Those for `extraRoutes` need the engines, and are in `engines/capabilities.py`."""

import re
from collections.abc import Iterator
from typing import Final

from tandem.api import names
from tandem.api.faults import Fault
from tandem.api.parse import label_faults
from tandem.api.service import Service

_URL: Final = re.compile(
    r"(?P<scheme>[a-z][-a-z0-9+.]*)://(?P<host>[-a-z0-9_.]+|\[[0-9a-f:.]+\])(:(?P<port>[0-9]{1,5}))?([/?#].*)?",
    re.ASCII | re.IGNORECASE,
)
_DEFAULT_PORTS: Final = {"http": 80, "https": 443}


def annotation_keys_are_names(service: Service) -> Iterator[Fault]:
    for key, value in service.spec.expose.annotations.items():
        if key.startswith("tandem.dev/"):
            reason = "the prefix tandem.dev/ is the operator's"
            yield Fault(f"spec.expose.annotations.{key}", reason, "use another")
        else:
            yield from label_faults({"annotations": {key: value}}, "spec.expose")


def labels_are_the_users_own(service: Service) -> Iterator[Fault]:
    labels = service.spec.expose.labels
    yield from label_faults({"labels": labels}, "spec.expose")
    for key in filter(names.is_own_label, labels):
        yield Fault(f"spec.expose.labels.{key}", "Tandem finds its objects by such labels", "use another key")


def origins_are_as_browsers_send_them(service: Service) -> Iterator[Fault]:
    """The router compares them as text, so any other spelling would never match."""
    cors = service.spec.expose.cors
    for index, text in enumerate(cors.origins if cors else ()):
        path, origin = f"spec.expose.cors.origins[{index}]", _origin(text)
        if text in ("*", origin):
            continue
        if origin:
            reason = "never matches: a browser sends an origin in lower case, with no path or default port"
            yield Fault(path, reason, f"write {origin}")
        elif "*" in text:
            yield Fault(path, "has a wildcard as a part", 'list each site, or write "*" alone for any')
        else:
            yield Fault(path, "is not an origin", "write scheme://host[:port], such as https://example.com")


def _origin(url: str) -> str | None:
    match = _URL.fullmatch(url)
    if match is None or int(match["port"] or 0) > 65535:
        return None
    scheme, port = match["scheme"].lower(), match["port"] and int(match["port"])
    suffix = "" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}"
    return f"{scheme}://{match['host'].lower()}{suffix}"


RULES: Final = (annotation_keys_are_names, labels_are_the_users_own, origins_are_as_browsers_send_them)
