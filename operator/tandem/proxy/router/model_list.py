"""`GET /v1/models` and `/v1/models/NAME`. They never wait for a pod, and never count as demand for one."""

import random
import re
import time
from typing import Any, Final
from urllib.parse import unquote

import msgspec

from tandem.proxy.model_names import unknown_model
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.request import Request
from tandem.proxy.router import lookup
from tandem.proxy.router.backend import Backend
from tandem.proxy.router.views import EITHER
from tandem.proxy.runtime import Runtime
from tandem.state import VERSION_SUFFIX

Json = dict[str, Any]

_PATH: Final = b"/v1/models"
_MAX_TRIES: Final = 2
_VERSION: Final = re.compile(VERSION_SUFFIX)


class _Cards(msgspec.Struct):
    data: list[Json]


class ModelList:
    def __init__(self, runtime: Runtime, backend: Backend) -> None:
        self._runtime, self._backend = runtime, backend
        self._started = int(time.time())
        self._last: Json | None = None  # for settings that name no model, as outside Kubernetes

    async def answer(self, request: Request, exchange: Exchange) -> None:
        listing = await self._from_engine(request) or self._from_settings() or self._last
        if listing is None:
            raise HttpError(503, "no_engine", "No engine has listed its models; `tandem status` says why.")
        cards = self._with_aliases(self._with_adapters(listing["data"]))
        if request.path == _PATH:
            exchange.respond(200, msgspec.json.encode(listing | {"data": cards}))
            return
        name = unquote(request.path[len(_PATH) + 1 :])
        if not (card := next((each for each in cards if each.get("id") == name), None)):
            raise unknown_model()
        exchange.respond(200, msgspec.json.encode(card))

    async def _from_engine(self, request: Request) -> Json | None:
        """It says more than the settings do, such as the longest context."""
        members = self._backend.decode_members()
        usable = [member for member in members if member.usable]
        for member in random.sample(usable, min(len(usable), _MAX_TRIES)):
            _, body = await lookup.get(member, _PATH, request, self._runtime.keys)
            try:
                msgspec.json.decode(body, type=_Cards)
            except msgspec.DecodeError:
                continue
            self._last = msgspec.json.decode(body, type=Json)
            return self._last
        return None

    def _from_settings(self) -> Json | None:
        settings = self._runtime.settings
        card = {"object": "model", "created": self._started, "owned_by": "tandem"}
        cards = [{"id": name} | card for name in (settings.model, *settings.adapters)]
        return {"object": "list", "data": cards} if settings.model else None

    def _with_adapters(self, cards: list[Json]) -> list[Json]:
        """Those that can be served now, whichever engine was asked."""
        views = self._backend.views()
        pods = views.whole.table.decode.pods
        if not (cards and pods and any(pod.state.adapters is not None for pod in pods)):
            return cards
        served = {each.name for pod in pods for each in pod.state.adapters or ()}
        served = {name for name in served if views.only(EITHER, name).table.decode.pods}
        own = [card for card in cards if not (card.get("parent") and _VERSION.search(str(card.get("id"))))]
        base = {key: cards[0][key] for key in ("object", "created", "owned_by") if key in cards[0]}
        unlisted = sorted(served.difference(card.get("id") for card in own))
        return [*own, *({"id": name} | base | {"parent": cards[0].get("id")} for name in unlisted)]

    def _with_aliases(self, cards: list[Json]) -> list[Json]:
        settings, listed = self._runtime.settings, [card.get("id") for card in cards]
        names = (settings.model, *settings.aliases) if settings.aliases and cards else ()
        return [*cards, *(cards[0] | {"id": name} for name in names if name not in listed)]
