"""`GET /v1/models` of an endpoint: the models of each service that takes the caller's key."""

import asyncio
import time
from typing import Any, Final
from urllib.parse import unquote

import msgspec

from tandem.proxy.digests import blake2s
from tandem.proxy.endpoint.services import Service, Services
from tandem.proxy.model_names import unknown_model
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.request import Request

Card = dict[str, Any]

_PATH: Final = b"/v1/models"
_KEPT_FOR: Final = 10.0  # seconds
_MAX_KEPT: Final = 20_000
_MAX_LISTINGS: Final = 8  # at once, since each is a request to every service


class _Cards(msgspec.Struct):
    data: list[Card]


class ModelList:
    def __init__(self, services: Services) -> None:
        self._services, self._started = services, int(time.time())
        self._kept: dict[tuple[Service, bytes], tuple[float, list[Card] | None]] = {}  # None: no valid key
        self._listings = asyncio.Semaphore(_MAX_LISTINGS)

    async def answer(self, request: Request, exchange: Exchange, credentials: bytes) -> None:
        if request.path == _PATH:
            async with self._listings:
                services = self._services.all
                found = await asyncio.gather(*(self._cards(each, request, credentials) for each in services))
            if found and all(cards is None for cards in found):
                raise HttpError(
                    401, "invalid_api_key", "No model takes this API key.", b"www-authenticate: Bearer\r\n"
                )
            listed = sorted((card for cards in found for card in cards or ()), key=lambda card: card["id"])
            exchange.respond(200, msgspec.json.encode({"object": "list", "data": listed}))
            return
        name = unquote(request.path[len(_PATH) + 1 :])
        service = self._services.by_model.get(name)
        cards = await self._cards(service, request, credentials) if service else None
        if not (card := next((each for each in cards or () if each["id"] == name), None)):
            raise unknown_model()
        exchange.respond(200, msgspec.json.encode(card))

    async def _cards(self, service: Service, request: Request, credentials: bytes) -> list[Card] | None:
        key = service, blake2s(credentials).digest() if service.upstream.asks_for_key else b""
        until, cards = self._kept.get(key, (0.0, []))
        if time.monotonic() > until:
            cards = self._read(service, cards, *await service.get(_PATH, credentials, request))
            if len(self._kept) >= _MAX_KEPT:
                self._kept.clear()
            self._kept[key] = time.monotonic() + _KEPT_FOR, cards
        if not cards:
            return cards
        # The settings say which names lead here. The service says more of each, such as its longest context.
        told, plain = {card.get("id"): card for card in cards}, self._plain_card()
        own = (name for name in service.upstream.models if self._services.by_model.get(name) is service)
        return [told.get(name) or plain | {"id": name} for name in own]

    def _read(
        self, service: Service, earlier: list[Card] | None, status: int, body: bytes
    ) -> list[Card] | None:
        if status == 401:
            return None
        try:
            cards = msgspec.json.decode(body, type=_Cards).data if status == 200 else []
        except msgspec.DecodeError:
            cards = []
        if known := [card for card in cards if isinstance(card.get("id"), str)]:
            return known
        # A service that does not answer stays listed for those who are known to be let in.
        return earlier if service.upstream.asks_for_key else earlier or [self._plain_card()]

    def _plain_card(self) -> Card:
        return {"id": "", "object": "model", "created": self._started, "owned_by": "tandem"}
