"""The router's process: its state, its gauges and its shutdown. pipeline.py has what a request meets."""

from collections.abc import Coroutine
from time import monotonic
from typing import Any

from tandem.proxy.base import EntryPoint
from tandem.proxy.router import ejection
from tandem.proxy.router.backend import Backend
from tandem.proxy.router.pipeline import RouterPipeline
from tandem.proxy.runtime import Options, Runtime
from tandem.state import RouterState


class Router(EntryPoint):
    def __init__(self, options: Options) -> None:
        runtime = Runtime("router", options)
        self.backend = backend = Backend(runtime)
        self._pipeline = pipeline = RouterPipeline(runtime, backend, self.is_ready)
        super().__init__(runtime, pipeline)
        gauge = runtime.metrics.gauge
        gauge("requests_inflight", "Requests being served.", lambda: backend.inflight)
        gauge("requests_waiting", "Requests that wait for a usable member.", lambda: backend.held)
        gauge("decode_members", "Usable decode members.", lambda: len(backend.table.decode.pods))
        runtime.metrics.total("ejections", "Members ejected for failing.", lambda: backend.ejector.ejections)

    def is_ready(self) -> bool:
        return self.backend.members.discovered and not self.is_draining

    def state(self) -> RouterState:
        options, backend = self.runtime.options, self.backend
        return RouterState(
            service=options.service_uid,
            pod=options.pod,
            draining=self.is_draining,
            inflight=backend.inflight,
            held=backend.held,
            requests=backend.requests,
            members=tuple(
                member.view(ejection.REASON if backend.ejector.is_out(member) else "")
                for _, member in sorted(backend.members.by_address.items())
            ),
            keys=self.runtime.keys.count(self.runtime.settings.tenants),
            dns_error=backend.members.dns_error,
            traffic=backend.traffic.report() if backend.traffic else None,
            canary=self._pipeline.canary.report(),
        )

    def background_loops(self) -> list[Coroutine[Any, Any, None]]:
        return [self.backend.members.run(), self._pipeline.tracer.run()]

    def tick(self) -> None:
        self.backend.tick()
        self._pipeline.limiter.tick(monotonic())

    async def shut_down(self) -> None:
        await super().shut_down()
        await self._pipeline.tracer.close()
