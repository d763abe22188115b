"""Which name leads to which service. Of two that claim a name, the older keeps it."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final
from urllib.parse import urlsplit

from tandem.api import names
from tandem.api.endpoint import Conflict, Endpoint, ServedModel
from tandem.api.service import Service
from tandem.kube.objects import Key, Object, is_deleting, key_of, status_of
from tandem.render import shared
from tandem.render.proxy import SETTINGS_FILE
from tandem.state import Settings, Upstream, read_settings

# A ConfigMap holds 1 MiB, and status lists each name too.
MAX_NAME_BYTES: Final = 400_000
_BYTES_PER_NAME: Final = 150


@dataclass(frozen=True)
class Offer:
    """What an endpoint needs to know of a service."""

    key: Key
    created: str
    labels: Mapping[str, str]
    upstream: Upstream
    extra_routes: Sequence[str]


@dataclass
class Table:
    services: list[Upstream] = field(default_factory=list)
    extra_routes: set[str] = field(default_factory=set)
    models: list[ServedModel] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    left_out: int = 0  # services whose names would exceed MAX_NAME_BYTES


def offer_of(service: Object, settings: Object | None) -> Offer | None:
    """From the settings that its routers run with, so that a refused edit changes nothing here either."""
    address, metadata = urlsplit(status_of(service).get("url") or ""), service["metadata"]
    if settings is None or is_deleting(service):
        return None
    with contextlib.suppress(ValueError):
        own = read_settings((settings.get("data") or {}).get(SETTINGS_FILE, "").encode())
        if own.model and address.port:
            asks_for_key = bool((service["spec"].get("expose") or {}).get("apiKeySecret"))
            upstream = _upstream(key_of(service), address.port, own, asks_for_key)
            labels = metadata.get("labels") or {}
            return Offer(key_of(service), metadata["creationTimestamp"], labels, upstream, own.extra_routes)
    return None


def offer_for(service: Service, labels: Mapping[str, str], created: str) -> Offer:
    """Of a service that is only in a file."""
    key, expose, own = Key(service.namespace, service.name), service.spec.expose, shared.settings(service)
    return Offer(
        key, created, labels, _upstream(key, expose.port, own, bool(expose.api_key_secret)), own.extra_routes
    )


def _upstream(key: Key, port: int, own: Settings, asks_for_key: bool) -> Upstream:
    models = tuple(dict.fromkeys((own.model, *own.aliases, *own.adapters)))
    return Upstream(names.host(key.name, key.namespace), port, models, asks_for_key)


def table_for(endpoint: Endpoint, offers: Iterable[Offer]) -> Table:
    """`offers` are those of its namespaces."""
    table, size = Table(), 0
    owners: dict[str, Key] = {}
    chosen = (each for each in offers if endpoint.spec.selector.matches(each.labels))
    for offer in sorted(chosen, key=lambda each: (each.created, each.key)):
        upstream = offer.upstream
        size += sum(len(name.encode()) + _BYTES_PER_NAME for name in upstream.models)
        if size > MAX_NAME_BYTES:
            table.left_out += 1
            continue
        won = tuple(name for name in upstream.models if owners.setdefault(name, offer.key) == offer.key)
        table.conflicts += [
            Conflict(model=name, kept_by=str(owners[name]), refused=str(offer.key))
            for name in upstream.models
            if name not in won
        ]
        table.models += [ServedModel(name=name, service=str(offer.key)) for name in won]
        if won:
            table.services.append(Upstream(upstream.host, upstream.port, won, upstream.asks_for_key))
            table.extra_routes.update(offer.extra_routes)
    table.models.sort(key=lambda each: each.name)
    return table
