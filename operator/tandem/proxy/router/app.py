"""The router's process: its state, its gauges and its shutdown. pipeline.py has what a request meets."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, Final

from tandem.proxy.base import Proxy
from tandem.proxy.clock import TICK, wait_until
from tandem.proxy.router import ejection
from tandem.proxy.router.backend import Backend
from tandem.proxy.router.pipeline import RouterPipeline
from tandem.proxy.runtime import Options, Runtime
from tandem.state import RouterState

log = logging.getLogger(__name__)

_SETTLE_SECONDS: Final = 3.0  # after SIGTERM, until the Service has stopped sending us connections


class Router(Proxy):
    def __init__(self, options: Options) -> None:
        runtime = Runtime("router", options)
        self.backend = backend = Backend(runtime)
        self._draining = False
        super().__init__(runtime, RouterPipeline(runtime, backend, self.is_ready))
        gauge = runtime.metrics.gauge
        gauge("requests_inflight", "Requests being served.", lambda: backend.inflight)
        gauge("requests_waiting", "Requests that wait for a usable member.", lambda: backend.held)
        gauge("decode_members", "Usable decode members.", lambda: len(backend.table.decode.pods))
        runtime.metrics.total("ejections", "Members ejected for failing.", lambda: backend.ejector.ejections)

    def is_ready(self) -> bool:
        return self.backend.members.discovered and not self._draining

    def state(self) -> RouterState:
        options, backend = self.runtime.options, self.backend
        return RouterState(
            service=options.service_uid,
            pod=options.pod,
            draining=self._draining,
            inflight=backend.inflight,
            held=backend.held,
            requests=backend.requests,
            members=tuple(
                member.view(ejection.REASON if backend.ejector.is_out(member) else "")
                for _, member in sorted(backend.members.by_address.items())
            ),
            keys=self.runtime.keys.count,
            dns_error=backend.members.dns_error,
            traffic=backend.traffic.report() if backend.traffic else None,
        )

    def background_loops(self) -> list[Coroutine[Any, Any, None]]:
        return [self.backend.members.run()]

    def tick(self) -> None:
        self.backend.tick()

    async def shut_down(self) -> None:
        self._draining = True
        await asyncio.sleep(_SETTLE_SECONDS)
        self.server.listener.close()
        log.info("no longer listening, with %d requests in flight", self.backend.inflight)
        await asyncio.sleep(TICK)  # for the request on a connection that was accepted last
        # A router cannot hand its streams over, and holds no GPU. So it waits, unless a flag says not to.
        settings, is_told = self.runtime.settings, "drain_timeout" in self.runtime.options.overrides
        longest = settings.drain_timeout if is_told else settings.request_timeout
        await wait_until(lambda: not self.server.busy, longest)
