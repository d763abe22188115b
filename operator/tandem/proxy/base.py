"""The process of a router or a sidecar: its two ports, its timer and its shutdown."""

import asyncio
import gc
import logging
import resource
import signal
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from time import monotonic
from typing import Any, Final

import msgspec

from tandem.proxy import heap, logs
from tandem.proxy.clock import TICK, wait_until
from tandem.proxy.metrics import CONTENT_TYPE
from tandem.proxy.pipeline import Pipeline, answer_probe
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.relay.limits import Limits
from tandem.proxy.relay.server import Server
from tandem.proxy.runtime import Runtime

log = logging.getLogger(__name__)

_SETTLE_SECONDS: Final = 3.0  # after SIGTERM, until the Service has stopped sending us connections
_TICKS_PER_SWEEP: Final = 5
_KEPT_BLOCK: Final = 2 << 20


class Proxy(ABC):
    def __init__(self, runtime: Runtime, pipeline: Pipeline) -> None:
        self.runtime, self.server, self._access_log = runtime, pipeline.server, pipeline.access_log
        self.admin = Server(self.serve_admin, limits=Limits(body_bytes=4096, request_seconds=float("inf")))
        self._apply_limits()
        metrics, bodies = runtime.metrics, self.server.bodies
        metrics.total("log_lines_dropped", "Lines that nobody read in time.", logs.dropped_lines)
        metrics.gauge("body_bytes", "Memory set aside for request bodies.", lambda: bodies.used)
        metrics.gauge("bodies_waiting", "Bodies that wait for memory.", lambda: len(bodies.waiting))

    @abstractmethod
    def is_ready(self) -> bool: ...

    def is_live(self) -> bool:
        return True

    @abstractmethod
    def state(self) -> msgspec.Struct: ...

    @abstractmethod
    def background_loops(self) -> list[Coroutine[Any, Any, None]]:
        """They run beside the requests. If one fails, the process does."""

    @abstractmethod
    def tick(self) -> None:
        """Called every `TICK` seconds."""

    @abstractmethod
    async def shut_down(self) -> None:
        """After SIGTERM: returns when the process may exit."""

    async def main(self) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 1 << 16 if most_files == resource.RLIM_INFINITY else min(most_files, 1 << 16)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most_files))
        # Requests make no cycles, so frequent collections would only walk over live streams.
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        # Once glibc has freed a block, it keeps twice that size. Otherwise long prompts cost page faults.
        bytes(_KEPT_BLOCK)
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        await self.run(stop)

    async def run(self, stop: asyncio.Event) -> None:
        host, port = self.runtime.options.listen
        await self.server.listen(host, port)
        await self.admin.listen(host, port + 1)
        async with asyncio.TaskGroup() as tasks:
            loops = [tasks.create_task(loop) for loop in (self._keep_ticking(), *self.background_loops())]
            await stop.wait()
            self.server.keep_alive = False
            await self.shut_down()
            self.server.interrupt(HttpError(503, "shutting_down", "The server is shutting down."))
            await wait_until(lambda: not self.server.busy, 1.0)
            for task in loops:
                task.cancel()
        self._access_log.flush()

    async def serve_admin(self, exchange: Exchange) -> None:
        if exchange.method not in (b"GET", b"HEAD"):
            raise HttpError(405, "method_not_allowed", "This port is read-only.", b"allow: GET, HEAD\r\n")
        if exchange.path == b"/state":
            exchange.respond(200, msgspec.json.encode(self.state()))
        elif exchange.path == b"/readyz":
            answer_probe(exchange, self.is_ready())
        elif exchange.path == b"/livez":
            answer_probe(exchange, self.is_live())
        elif exchange.path == b"/metrics":
            exchange.respond(200, await self.metrics_page(), CONTENT_TYPE)
        else:
            raise HttpError(404, "not_found", "No such route.")

    async def metrics_page(self) -> bytes:
        return self.runtime.metrics.render()

    def _apply_limits(self) -> None:
        self.server.limits.body_bytes = self.runtime.settings.max_request_size
        self.server.limits.request_seconds = self.runtime.settings.request_timeout

    async def _keep_ticking(self) -> None:
        while True:
            for _ in range(_TICKS_PER_SWEEP):
                await asyncio.sleep(TICK)
                self.runtime.clock.tick()
                self.tick()
                self._access_log.flush()
            self.server.sweep(monotonic())
            self.admin.sweep(monotonic())
            heap.trim_after_burst(self.server.bodies)
            self.runtime.reload()
            self._apply_limits()


class EntryPoint(Proxy):
    """One that clients call through a Service: a router, or an endpoint."""

    def __init__(self, runtime: Runtime, pipeline: Pipeline) -> None:
        super().__init__(runtime, pipeline)
        self.is_draining = False

    async def shut_down(self) -> None:
        self.is_draining = True
        await asyncio.sleep(_SETTLE_SECONDS)
        self.server.listener.close()
        log.info(
            "no longer listening, with %d requests in flight",
            sum([each.busy for each in self.server.connections]),
        )
        await asyncio.sleep(TICK)  # for the request on a connection that was accepted last
        # A router cannot hand its streams over, and holds no GPU. So it waits, unless a flag says not to.
        settings, is_told = self.runtime.settings, "drain_timeout" in self.runtime.options.overrides
        longest = settings.drain_timeout if is_told else settings.request_timeout
        await wait_until(lambda: not self.server.busy, longest)
