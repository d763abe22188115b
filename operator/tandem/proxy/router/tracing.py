"""Turns tracing on and off with the settings. OpenTelemetry is imported only once it is on."""

import asyncio
import importlib
import logging
import threading
from typing import Final, Protocol

from tandem.proxy.logs import AccessLine
from tandem.proxy.router.request import RouterRequest
from tandem.proxy.runtime import Runtime
from tandem.state import Tracing

log = logging.getLogger(__name__)

_FOLLOW_EVERY: Final = 0.5  # seconds
_FLUSH_WITHIN: Final = 2.0


class Spans(Protocol):
    def begin(self, request: RouterRequest) -> None: ...
    def end(self, request: RouterRequest, line: AccessLine) -> None: ...
    def close(self) -> None: ...


class Tracer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._settings = runtime, runtime.settings.tracing
        self.spans = self._load(self._settings)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_EVERY)
            if (settings := self._runtime.settings.tracing) != self._settings:
                self._settings, spans = settings, await asyncio.to_thread(self._load, settings)
                await self.close()
                self.spans = spans

    async def close(self) -> None:
        """A collector that does not answer must not keep the process."""
        spans, self.spans = self.spans, None
        if spans:
            closing = threading.Thread(target=spans.close, daemon=True)
            closing.start()
            await asyncio.to_thread(closing.join, _FLUSH_WITHIN)

    def _load(self, settings: Tracing | None) -> Spans | None:
        if settings is None:
            return None
        try:
            module = importlib.import_module("tandem.proxy.router.spans")
            spans: Spans = module.OtlpSpans(settings, self._runtime.options.pod)
        except ValueError as error:
            log.warning("tracing is off: %s", error)
            return None
        return spans
