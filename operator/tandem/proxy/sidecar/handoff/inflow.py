"""When KV last came from each prefill pod, which tells a slow transfer from one that has stopped.

Engines count a transfer only at its end. Over TCP one can take minutes, but the kernel counts its bytes as
they come. Over RDMA the kernel sees none, and transfers are short, so other hand-offs' arrivals are enough.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from tandem.proxy.members import Member
from tandem.proxy.sidecar.handoff import tcp_counters
from tandem.proxy.sidecar.handoff.tcp_counters import TcpConnection

_MIN_BYTES_PER_SECOND = 128 << 10  # far above heartbeats, and far below any link
# Of the time after which a transfer is called stuck:
_WATCH_AFTER = 1 / 4
_READ_EVERY = 1 / 8


class Inflow:
    def __init__(self, own_port: int, read: Callable[[], list[TcpConnection]] = tcp_counters.read) -> None:
        self._own_port, self._read = own_port, read
        self.is_watching = False  # only while some transfer is late, so that the others cost nothing
        self.newest_arrived = 0.0  # when the youngest of the hand-offs that have arrived was sent
        self._moved: dict[str, float] = {}  # by the prefill sidecar's address
        self._received: dict[int, int] = {}  # by connection, at the last reading
        self._last_read: float | None = None

    def last_moved(self, prefill: Member) -> float:
        return self._moved.get(prefill.address, 0.0)

    def saw_arrival(self, prefill: Member, sent: float, no_earlier_than: float) -> None:
        self._moved[prefill.address] = max(self.last_moved(prefill), no_earlier_than)
        self.newest_arrived = max(self.newest_arrived, sent)

    def watch(self, waits: Iterable[tuple[Member, float]], now: float, deadline: float) -> None:
        """`waits` are the hand-offs that may be waiting for KV: from whom, and since when."""
        late = {prefill for prefill, since in waits if now - since > deadline * _WATCH_AFTER}
        self.is_watching = bool(late)
        if not late:
            self._moved.clear()
            self._last_read = None
        elif self._last_read is None or now - self._last_read >= deadline * _READ_EVERY:
            self._count_bytes(late, now)

    def _count_bytes(self, prefills: Collection[Member], now: float) -> None:
        connections = self._read()
        sidecars = {(pool.host, pool.port) for each in prefills for pool in (each.pool, each.admin)}
        grown: Counter[str] = Counter()
        for each in connections:
            # Between two processes of one host, the address does not say whose bytes they are.
            is_local = each.local[0] == each.remote[0]
            if not (is_local or each.remote in sidecars or each.local[1] == self._own_port):
                grown[each.remote[0]] += each.received - self._received.get(each.id, 0)
        if self._last_read is not None:
            least = (now - self._last_read) * _MIN_BYTES_PER_SECOND
            self._moved |= {each.address: now for each in prefills if grown[each.pool.host] >= least}
        self._received, self._last_read = {each.id: each.received for each in connections}, now
