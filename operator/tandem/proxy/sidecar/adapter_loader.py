"""Keeps the live adapters of the settings loaded in the engine, one call at a time."""

import asyncio
import logging
import re
from contextlib import suppress
from typing import Final

import msgspec

from tandem.engines.wire import AdapterApi
from tandem.proxy.clock import TICK
from tandem.proxy.relay.errors import UpstreamError, quote
from tandem.proxy.runtime import Runtime
from tandem.proxy.sidecar.adapter_set import AdapterSet
from tandem.proxy.sidecar.engine_client import EngineClient
from tandem.state import VERSION_SUFFIX, AdapterState, LiveAdapter, Phase, versioned

log = logging.getLogger(__name__)

# An engine makes no progress while it downloads an adapter. Up to this long, that is no stall.
_LOADS_WITHIN: Final = 300.0


class _Card(msgspec.Struct):
    id: str
    parent: str | None = None


class _Cards(msgspec.Struct):
    data: list[_Card]


class AdapterLoader:
    def __init__(self, runtime: Runtime, engine: EngineClient, api: AdapterApi) -> None:
        self._runtime, self._clock, self._engine, self._api = runtime, runtime.clock, engine, api
        self._boot, self._set = "", AdapterSet()
        self._last_wanted: tuple[LiveAdapter, ...] = ()
        self._loading_until = 0.0

    def report(self) -> tuple[AdapterState, ...]:
        if self._boot != self._engine.health.boot:
            self._set.begin_run(())
        return self._set.report(self._wanted())

    def tick(self) -> None:
        if (now := self._clock.now()) < self._loading_until:
            self._engine.health.saw_life(now)
            self._engine.health.ranks.ignore_silence_until(now)

    async def run(self) -> None:
        while True:
            with suppress(UpstreamError, msgspec.DecodeError):  # the monitor judges the engine's health
                while self._engine.phase == Phase.READY and await self._step():
                    pass
            await asyncio.sleep(2 * TICK)

    def _wanted(self) -> tuple[LiveAdapter, ...]:
        """While a service goes back to loading at the start, its old pods keep what they have."""
        settings = self._runtime.settings
        kept = (each for each in self._last_wanted if each.name in settings.adapters)
        self._last_wanted = settings.live_adapters or tuple(kept)
        return self._last_wanted

    async def _step(self) -> bool:
        """False if there is nothing to do."""
        if self._boot != self._engine.health.boot:
            await self._begin_run()
        elif unwanted := self._set.to_unload(self._wanted(), self._clock.now()):
            # Requests that are running keep their adapter.
            request = self._api.unload(versioned(unwanted.name, unwanted.version))
            await self._engine.pool.fetch(request.path, request.body)
            self._set.unloaded(unwanted)
            log.info("adapter %r (%s) is unloaded", unwanted.name, unwanted.version)
        elif missing := self._set.to_load(self._wanted(), self._clock.now()):
            await self._load(missing)
        else:
            return False
        return True

    async def _begin_run(self) -> None:
        boot = self._engine.health.boot
        self._set.begin_run(await self._listed())
        self._boot = boot

    async def _listed(self) -> list[AdapterState]:
        """The engine may have outlived an earlier sidecar, or a call that broke off."""
        _, body = await self._engine.pool.fetch(b"/v1/models")
        cards = msgspec.json.decode(body, type=_Cards).data
        found = (re.search(VERSION_SUFFIX, card.id) for card in cards if card.parent)
        return [AdapterState(each.string[: each.start()], each[1]) for each in found if each]

    async def _load(self, adapter: LiveAdapter) -> None:
        request = self._api.load(versioned(adapter.name, adapter.version), adapter.location)
        self._loading_until = self._clock.now() + _LOADS_WITHIN
        try:
            status, body = await self._engine.pool.fetch(request.path, request.body)
            has_it = status == 200 or AdapterState(adapter.name, adapter.version) in await self._listed()
            detail, is_harmful = quote(body), False
        except UpstreamError as error:
            if error.unsent:
                raise
            has_it, detail, is_harmful = False, f"the engine ended or hung while it tried: {error}", True
        finally:
            self._loading_until = 0.0
        if has_it:
            self._set.loaded(adapter)
            log.info("adapter %r (%s) is loaded", adapter.name, adapter.version)
        else:
            self._set.failed(adapter, detail, self._clock.now(), is_harmful=is_harmful)
            log.warning("adapter %r (%s) cannot be loaded: %s", adapter.name, adapter.version, detail)
