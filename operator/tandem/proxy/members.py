"""A service's engine pods, found through DNS and known by their `/state`.

DNS lags, so it only adds candidates: one is dropped when it has left DNS and no longer answers.
"""

import asyncio
import logging
import random
import socket
from collections.abc import Callable, Sequence
from time import monotonic
from urllib.parse import quote

import msgspec

from tandem.proxy import header_names
from tandem.proxy.clock import AwakeClock
from tandem.proxy.dns import full_name
from tandem.proxy.pod import Pod
from tandem.proxy.relay.client import ConnectionPool, join_address
from tandem.proxy.relay.errors import Cause, UpstreamError
from tandem.state import MemberState, MemberView, read_member_state

log = logging.getLogger(__name__)

KEEP_ALIVE = 60.0
_RESOLVE_EVERY = 1.0
_POLL_SECONDS = 5.0
_FASTEST_POLL, _SLOWEST_POLL = 0.25, 3.0
_NO_ADDRESSES = (socket.EAI_NONAME, socket.EAI_NODATA)


def identity(service_uid: str, role: str, kv_key: str) -> bytes:
    """Sent with each request, since another pod can get the address between two polls."""
    return "/".join(quote(part, safe="") for part in (service_uid, role, kv_key)).encode()


class Member(Pod):
    """A pod, with our connections to its sidecar."""

    def __init__(self, host: str, port: int, now: float) -> None:
        super().__init__(join_address(host, port))
        self.pool = ConnectionPool(host, port, KEEP_ALIVE)
        self.admin = ConnectionPool(host, port + 1, KEEP_ALIVE)
        self.header = b""  # the line with its identity
        self.polled = False
        self.seen = now
        self.unreadable = ""  # why its `/state` cannot be used

    def view(self, ejected: str = "") -> MemberView:
        state = msgspec.structs.replace(self.state, prefixes=(), tenants={})
        return MemberView(self.address, self.reachable, state, ejected)


class Members:
    def __init__(
        self,
        names: Sequence[tuple[str, int]],
        service_uid: str,
        clock: AwakeClock,
        polls_per_second: float,
        on_change: Callable[[], None] = lambda: None,
        on_prefixes: Callable[[MemberState, set[str]], None] | None = None,
    ) -> None:
        self._service_uid, self._clock, self._on_change = service_uid, clock, on_change
        self._polls_per_second, self._on_prefixes = polls_per_second, on_prefixes
        self._listed: dict[tuple[str, int], set[str]] = {name: set() for name in names}
        self._aliases: dict[str, str] = {}
        self._resolving: asyncio.Task[None] | None = None
        self._tasks = asyncio.TaskGroup()
        self._turns: dict[int, list[asyncio.Future[None]]] = {}  # of polls, by when they are due
        self._offset = random.uniform(0, _FASTEST_POLL)  # so that routers on one node take turns
        self.by_address: dict[str, Member] = {}
        self.discovered = False  # DNS has given a definite answer
        self.dns_error = ""  # of the last look-up

    @property
    def poll_seconds(self) -> float:
        return min(max(len(self.by_address) / self._polls_per_second, _FASTEST_POLL), _SLOWEST_POLL)

    def find(self, host: str, port: int) -> Member | None:
        address = join_address(host, port)
        return self.by_address.get(self._aliases.get(address, address))

    def suspend(self, member: Member) -> None:
        member.suspended = True
        self._on_change()

    async def run(self) -> None:
        async with self._tasks:
            while True:
                await self.refresh()
                await asyncio.sleep(_RESOLVE_EVERY)

    async def refresh(self) -> None:
        """Resolve the names, and hear from whoever is new. Callers that come together share one look-up."""
        if not self._resolving or self._resolving.done():
            self._resolving = self._tasks.create_task(self._resolve_all())
        await asyncio.shield(self._resolving)

    async def _resolve_all(self) -> None:
        errors = [await self._resolve(*name) for name in self._listed]
        error = next(filter(None, errors), "")
        if error != self.dns_error:
            log.warning(error or "DNS answers again")
            self.dns_error = error
        deadline = monotonic() + 1.0
        while not all(m.polled for m in self.by_address.values()) and monotonic() < deadline:
            await asyncio.sleep(0.01)
        self.discovered |= not errors or not all(errors)

    async def _resolve(self, name: str, port: int) -> str:
        """Returns the error, if the resolver gave no definite answer."""
        if join_address(name, port) in self._listed[name, port]:
            return ""  # the name is an address
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                full_name(name), port, type=socket.SOCK_STREAM
            )
        except OSError as error:
            # A headless Service with no pods has no name. Any other failure says nothing about the pods.
            if error.errno not in _NO_ADDRESSES:
                return f"{name} cannot be looked up: {error.strerror}"
            self._listed[name, port] = set()
            return ""
        # A dual-stack pod is one member.
        hosts = [str(entry[4][0]) for entry in found if entry[0] == socket.AF_INET]
        hosts = hosts or [str(entry[4][0]) for entry in found]
        self._listed[name, port] = {join_address(host, port) for host in hosts}
        self._aliases[join_address(name, port)] = join_address(hosts[0], port) if len(hosts) == 1 else ""
        for host in hosts:
            if join_address(host, port) not in self.by_address:
                member = Member(host, port, self._clock.now())
                self.by_address[member.address] = member
                self._tasks.create_task(self._follow(member))
        return ""

    async def _follow(self, member: Member) -> None:
        while member.reachable or member.pool.calls or self._is_listed(member):
            self._adopt(member, await self._poll(member))
            member.pool.sweep(monotonic())
            await self._next_turn()
        del self.by_address[member.address]
        member.pool.close()
        member.admin.close()

    def _next_turn(self) -> asyncio.Future[None]:
        """Polls that are due at about the same time share one wake-up, which costs more than a poll."""
        beats = max(round(self.poll_seconds * random.uniform(0.8, 1.2) / _FASTEST_POLL), 1)
        due = int((monotonic() - self._offset) / _FASTEST_POLL + 0.1) + beats
        loop = asyncio.get_running_loop()
        if due not in self._turns:
            self._turns[due] = []
            loop.call_later(due * _FASTEST_POLL + self._offset - monotonic(), self._begin_turn, due)
        turn: asyncio.Future[None] = loop.create_future()
        self._turns[due].append(turn)
        return turn

    def _begin_turn(self, due: int) -> None:
        for turn in self._turns.pop(due):
            if not turn.cancelled():
                turn.set_result(None)

    def _is_listed(self, member: Member) -> bool:
        return any(member.address in addresses for addresses in self._listed.values())

    async def _poll(self, member: Member) -> MemberState | None:
        began = self._clock.now()
        try:
            async with asyncio.timeout(_POLL_SECONDS):
                status, body = await member.admin.fetch(b"/state")
        except (TimeoutError, UpstreamError) as error:
            we_slept = isinstance(error, TimeoutError) and self._clock.now() - began < _POLL_SECONDS / 2
            our_fault = we_slept or (isinstance(error, UpstreamError) and error.cause == Cause.EXHAUSTED)
            return member.state if our_fault and member.reachable else None
        return self._read_state(member, body) if status == 200 else None

    def _read_state(self, member: Member, body: bytes) -> MemberState | None:
        try:
            state = read_member_state(body)
        except ValueError as error:
            if member.unreadable != str(error):
                member.unreadable = str(error)
                log.warning(
                    "member %s is not used, since its /state cannot be read: %s", member.address, error
                )
            return None
        ours = not self._service_uid or state.service == self._service_uid
        return state if state.boot and ours else None

    def _adopt(self, member: Member, state: MemberState | None) -> None:
        before = _routing_facts(member)
        member.polled, member.suspended, member.reachable = True, False, state is not None
        if state:
            if self._on_prefixes and state.prefixes != member.state.prefixes:
                self._on_prefixes(state, set(state.prefixes).difference(member.state.prefixes))
            member.seen = self._clock.now()
            member.take_report(state, len(member.pool.calls), monotonic())
        after = _routing_facts(member)
        if after != before:
            expected = identity(member.state.service, member.state.role, member.state.kv_key)
            member.header = b"%b: %b\r\n" % (header_names.MEMBER, expected)
            if after[:2] != before[:2]:
                phase = member.state.phase if member.reachable else "unreachable"
                log.info("member %s (%s) is %s", member.address, member.state.pod, phase)
            self._on_change()


def _routing_facts(member: Member) -> tuple[object, ...]:
    state = member.state
    return member.reachable, state.phase, member.suspended, state.boot, state.pairs, state.adapters
