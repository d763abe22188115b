"""Polls routers' `/state`, each in a task of its own, so that a reconcile only ever reads the last answer."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

import httpx
import msgspec

from tandem.plan.objects import Key
from tandem.plan.sight import Sight, without_load
from tandem.state import ADMIN_PORT, RouterState

INTERVAL: Final = 1.0
TIMEOUT: Final = 3.0
MOST_POLLS_A_SECOND: Final = 50  # of all routers together
MOST_AT_ONCE: Final = 32
MOST_ROUTERS: Final = 3  # of one service
LARGEST_ANSWER: Final = 16 << 20
# An answer is trusted through this many failed polls, so that a hiccup flaps no condition.
PATIENCE: Final = 4

# Given each router's latest answer with its load, or None for one that failed its last poll or has had none.
# It returns whether the service needs a pass.
LoadListener = Callable[[Sequence[RouterState | None]], bool]


@dataclass
class _Router:
    address: str
    uid: str  # of its service
    state: RouterState | None = None
    load: RouterState | None = None  # the whole answer, kept only for a listener
    error: str = ""
    task: asyncio.Task[None] = field(init=False)


class RouterPoller:
    def __init__(
        self, changed: Callable[[Key], None], port: int = ADMIN_PORT, polls: Counter[str] | None = None
    ) -> None:
        self._changed = changed
        self._port = port
        # No connection is kept: httpx's pool gets slower with each one that it holds.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.AsyncClient(limits=limits, timeout=None, trust_env=False)
        # Routers that time out wait in a line of their own.
        self._answering = asyncio.Semaphore(MOST_AT_ONCE)
        self._silent = asyncio.Semaphore(MOST_AT_ONCE)
        self._services: dict[Key, dict[str, _Router]] = {}
        self._listeners: dict[Key, LoadListener] = {}
        self._count = 0
        self._polls = Counter() if polls is None else polls  # by result

    def follow(
        self, key: Key, uid: str, addresses: Mapping[str, str], listener: LoadListener | None = None
    ) -> None:
        """Poll these routers of a service, given by pod name, and no others.

        With a listener every router is polled, since any of them may hold the request that wakes a pool.
        """
        self._listeners.pop(key, None)
        if listener:
            self._listeners[key] = listener
        most = len(addresses) if listener else MOST_ROUTERS
        routers = self._services.pop(key, {})
        for pod, router in list(routers.items()):
            if (addresses.get(pod), uid) != (router.address, router.uid):
                routers.pop(pod).task.cancel()
                self._count -= 1
        for pod in sorted(addresses.keys() - routers.keys())[: max(most - len(routers), 0)]:
            router = routers[pod] = _Router(addresses[pod], uid)
            router.task = asyncio.create_task(self._poll(key, router))
            self._count += 1
        if routers:
            self._services[key] = routers

    def sight(self, key: Key) -> Sight:
        routers = [router for _, router in sorted(self._services.get(key, {}).items())]
        if states := [router.state for router in routers if router.state is not None]:
            return Sight(states)
        if routers and all(router.error for router in routers):
            return Sight(error=routers[0].error)
        return Sight(pending=bool(routers))

    async def close(self) -> None:
        tasks = [router.task for routers in self._services.values() for router in routers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.aclose()

    async def _poll(self, key: Key, router: _Router) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            before = router.state, router.error
            try:
                async with self._silent if failures else self._answering, asyncio.timeout(TIMEOUT):
                    answer = await self._read(router)
                router.state, router.error = without_load(answer), ""
                router.load = answer if key in self._listeners else None
                failures = 0
            except (httpx.HTTPError, OSError, msgspec.DecodeError, ValueError) as error:
                failures, router.load = failures + 1, None
                if failures >= PATIENCE:
                    router.state, router.error = None, str(error) or "timed out"
            self._polls["error" if failures else "ok"] += 1
            listener = self._listeners.get(key)
            is_news = listener and listener([each.load for each in self._services[key].values()])
            if is_news or (router.state, router.error) != before:
                self._changed(key)
            interval = max(INTERVAL, self._count / MOST_POLLS_A_SECOND) * (5 if failures > PATIENCE else 1)
            await asyncio.sleep(interval * random.uniform(0.9, 1.1) - (time.monotonic() - began))

    async def _read(self, router: _Router) -> RouterState:
        url = httpx.URL(scheme="http", host=router.address, port=self._port, path="/state")
        body = bytearray()
        async with self._client.stream("GET", url) as response:
            if response.status_code != 200:
                raise ValueError(f"it answered {response.status_code}")
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > LARGEST_ANSWER:
                    raise ValueError("its answer is too large")
        state = msgspec.json.decode(body, type=RouterState)
        if state.service != router.uid:
            raise ValueError("its address now belongs to another service")
        return state
