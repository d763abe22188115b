"""The services behind an endpoint, by the names of their models."""

import asyncio
import socket
from collections.abc import Sequence
from time import monotonic
from typing import Final

from tandem.proxy.dns import full_name
from tandem.proxy.relay.client import ConnectionPool
from tandem.proxy.relay.errors import UpstreamError
from tandem.proxy.request import Request
from tandem.proxy.runtime import Runtime
from tandem.state import Upstream

_KEEP_ALIVE: Final = 60.0
_LOOK_UP_WITHIN: Final = 1.0  # so that a broken service delays no list of models for long
# Nothing polls a service's routers, so only TCP can tell that one has gone with its node. The time-out is
# longer than a router may leave a body unread.
_TCP_OPTIONS: Final = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 70_000}
_SOCKET_OPTIONS: Final = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), n)
        for name, n in _TCP_OPTIONS.items()
        if hasattr(socket, name)
    ),
]


class Service:
    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.pool = ConnectionPool(full_name(upstream.host), upstream.port, _KEEP_ALIVE)
        self.pool.socket_options = _SOCKET_OPTIONS
        self.requests = 0
        self.waiting_bytes = 0  # of the bodies of requests that have no answer yet

    async def get(self, target: bytes, credentials: bytes, request: Request) -> tuple[int, bytes]:
        """On a client's behalf. The status is 0 if there was no answer."""
        try:
            async with asyncio.timeout(_LOOK_UP_WITHIN):
                return await self.pool.fetch(
                    target, b"", b"%bx-request-id: %b\r\n" % (credentials, request.id)
                )
        except (TimeoutError, UpstreamError):
            return 0, b""


class Services:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._listed: Sequence[Upstream] = ()
        self.all: list[Service] = []
        self.by_model: dict[str, Service] = {}
        self.tick()

    def tick(self) -> None:
        if (listed := self._runtime.settings.services) is not self._listed:
            self._follow(listed)
        for service in self.all:
            service.pool.sweep(monotonic())

    def _follow(self, listed: Sequence[Upstream]) -> None:
        """Requests that are under way go on, also to a service that has left the list."""
        earlier = {(each.upstream.host, each.upstream.port): each for each in self.all}
        self._listed, self.all, self.by_model = listed, [], {}
        for upstream in listed:
            service = earlier.pop((upstream.host, upstream.port), None) or Service(upstream)
            service.upstream = upstream
            self.all.append(service)
            for name in upstream.models:
                self.by_model.setdefault(name, service)
        for service in earlier.values():
            service.pool.close()
