"""Polls routers' `/state`, each in a task of its own, so a reconcile never waits for a router."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

import aiohttp
import msgspec

from tandem.kube.objects import Key
from tandem.plan.observe.routers import PodUsage, RouterReports, usage_by_pod, without_load
from tandem.state import ADMIN_PORT, RouterState, read_router_state

INTERVAL: Final = 1.0
TIMEOUT: Final = 3.0
MAX_CONCURRENT_POLLS: Final = 64  # per budget
MAX_ROUTERS: Final = 3  # polled per service, unless a listener needs them all
MAX_UNREADY_ROUTERS: Final = 2  # polled beside those, to learn why they are not ready
MAX_ANSWER_BYTES: Final = 16 << 20
# The last answer is kept until this many polls in a row have failed, so that conditions do not flap.
FAILURE_THRESHOLD: Final = 4

# Given each router's latest answer with its load, or None for one that failed its last poll or has had none.
# It returns whether the service needs a reconcile.
LoadListener = Callable[[Sequence[RouterState | None]], bool]


def combined(*listeners: LoadListener | None) -> LoadListener | None:
    """A listener that calls every one of them, and asks for a reconcile if any does."""
    given = [listener for listener in listeners if listener]
    return (lambda answers: sum(listener(answers) for listener in given) > 0) if given else None


class _AnotherService(ValueError):
    """The router that answered has another service's UID."""


class _PollBudget:
    """A rate of polls that one class of services shares. However large the class, it delays no other."""

    def __init__(self, polls_per_second: int) -> None:
        self.polls_per_second = polls_per_second
        self.routers = 0
        self.concurrency = asyncio.Semaphore(MAX_CONCURRENT_POLLS)

    @property
    def interval(self) -> float:
        return max(INTERVAL, self.routers / self.polls_per_second)


@dataclass
class _Router:
    address: str
    uid: str  # of its service
    is_ready: bool
    budget: _PollBudget
    moved: asyncio.Event = field(default_factory=asyncio.Event)  # to another budget
    state: RouterState | None = None
    load: RouterState | None = None  # the whole answer, kept only for a listener
    usage: Mapping[str, PodUsage] = field(default_factory=dict)
    error: str = ""
    serves_another: bool = False
    task: asyncio.Task[None] = field(init=False)


class RouterPoller:
    def __init__(
        self, changed: Callable[[Key], None], port: int = ADMIN_PORT, polls: Counter[str] | None = None
    ) -> None:
        self._changed = changed
        self._port = port
        # No keep-alive: it would hold a connection open to every router in the cluster.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(), auto_decompress=False
        )
        # Scaling from zero and each step of a rollout wait for a poll, so those services have their own.
        self._autoscaled, self._unsettled, self._settled = _PollBudget(200), _PollBudget(50), _PollBudget(50)
        # Failing routers have a separate limit, so their time-outs delay no healthy router.
        self._failing = asyncio.Semaphore(MAX_CONCURRENT_POLLS)
        self._services: dict[Key, dict[str, _Router]] = {}
        self._listeners: dict[Key, LoadListener] = {}
        self._polls = Counter() if polls is None else polls  # by result

    def follow(
        self,
        key: Key,
        uid: str,
        addresses: Mapping[str, str],
        listener: LoadListener | None = None,
        *,
        is_settled: bool = False,
        unready: Mapping[str, str] | None = None,
    ) -> None:
        """Poll these routers of a service, given by pod name, and no others.

        With a listener every router is polled, since any of them may hold the request that wakes a pool.
        What `unready` routers say is reported apart, since they take no requests.
        """
        self._listeners.pop(key, None)
        if listener:
            self._listeners[key] = listener
        limit = len(addresses) if listener else MAX_ROUTERS
        budget = self._autoscaled if listener else self._settled if is_settled else self._unsettled
        wanted = {pod: (address, uid, True) for pod, address in addresses.items()}
        few = sorted((unready or {}).items())[:MAX_UNREADY_ROUTERS]
        wanted |= {pod: (address, uid, False) for pod, address in few}
        routers = self._services.pop(key, {})
        for pod, router in list(routers.items()):
            router.budget.routers -= 1
            if wanted.get(pod) != (router.address, router.uid, router.is_ready):
                routers.pop(pod).task.cancel()
            elif router.budget is not budget:
                router.budget = budget
                router.moved.set()
        free = max(limit - sum(router.is_ready for router in routers.values()), 0)
        for pod in (*sorted(addresses.keys() - routers.keys())[:free], *(dict(few).keys() - routers.keys())):
            router = routers[pod] = _Router(*wanted[pod], budget)
            router.task = asyncio.create_task(self._poll(key, router))
        budget.routers += len(routers)
        if routers:
            self._services[key] = routers

    def reports(self, key: Key) -> RouterReports:
        polled = sorted(self._services.get(key, {}).items())
        routers = [router for _, router in polled if router.is_ready]
        unready = {pod: router.state for pod, router in polled if router.state and not router.is_ready}
        if states := [router.state for router in routers if router.state is not None]:
            usage = next(router.usage for router in routers if router.state is not None)
            return RouterReports(states, unready=unready, usage=usage)
        if routers and all(router.error for router in routers):
            serve_another = any(router.serves_another for router in routers)
            return RouterReports(error=routers[0].error, unready=unready, serve_another=serve_another)
        return RouterReports(pending=bool(routers), unready=unready)

    async def close(self) -> None:
        tasks = [router.task for routers in self._services.values() for router in routers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    async def _poll(self, key: Key, router: _Router) -> None:
        failures = 0
        while True:
            before = router.state, router.error
            try:
                async with self._failing if failures else router.budget.concurrency, asyncio.timeout(TIMEOUT):
                    began = time.monotonic()
                    answer = await self._read(router)
                router.state, router.error = without_load(answer), ""
                router.usage = usage_by_pod(answer)
                router.load = answer if key in self._listeners else None
                failures = 0
            except (aiohttp.ClientError, OSError, msgspec.DecodeError, ValueError) as error:
                failures, router.load = failures + 1, None
                if failures >= FAILURE_THRESHOLD:
                    router.state, router.error = None, str(error) or "timed out"
                    router.serves_another = isinstance(error, _AnotherService)
            if router.is_ready or not failures:  # one that is still starting is expected to fail
                self._polls["error" if failures else "ok"] += 1
            listener = self._listeners.get(key) if router.is_ready else None
            loads = [each.load for each in self._services[key].values() if each.is_ready]
            if (listener and listener(loads)) or (router.state, router.error) != before:
                self._changed(key)
            await _wait_for_next_poll(router, began, 5 if failures > FAILURE_THRESHOLD else 1)

    async def _read(self, router: _Router) -> RouterState:
        host = f"[{router.address}]" if ":" in router.address else router.address
        body = bytearray()
        url, plain = f"http://{host}:{self._port}/state", {"Accept-Encoding": "identity"}
        async with self._session.get(url, headers=plain, allow_redirects=False) as response:
            if response.status != 200:
                raise ValueError(f"it answered {response.status}")
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MAX_ANSWER_BYTES:
                    raise ValueError("its answer is too large")
        state = read_router_state(bytes(body))
        if state.service != router.uid:
            raise _AnotherService("its address now belongs to another service")
        return state


async def _wait_for_next_poll(router: _Router, since: float, intervals: int) -> None:
    """The interval is worked out again if the router moves to another budget meanwhile."""
    with contextlib.suppress(TimeoutError):
        while True:
            router.moved.clear()
            due = since + intervals * router.budget.interval * random.uniform(0.9, 1.1)
            async with asyncio.timeout(due - time.monotonic()):
                await router.moved.wait()
