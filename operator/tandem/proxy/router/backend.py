"""One service as a router knows it: its pods, what they have been sent, and who waits for them."""

from time import monotonic
from typing import Final

from tandem.proxy.clock import TICK
from tandem.proxy.members import Member, Members
from tandem.proxy.pod import Pod
from tandem.proxy.prompt.hashes import read_summary
from tandem.proxy.relay.errors import Cause, UpstreamError
from tandem.proxy.router import resume_rules, retry
from tandem.proxy.router.backlog import Backlog
from tandem.proxy.router.ejection import Ejector
from tandem.proxy.router.queue import WaitQueue
from tandem.proxy.router.scheduler import History, Snapshot
from tandem.proxy.router.summaries import unseal
from tandem.proxy.router.table import Table
from tandem.proxy.router.traffic import TrafficMeter
from tandem.proxy.router.views import Views
from tandem.proxy.runtime import Runtime
from tandem.state import MemberState

_POLLS_PER_SECOND: Final = 80
_SILENT_SECONDS: Final = 2.0  # a pod that is only too busy to answer a poll keeps its streams


class Backend:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, options = runtime, runtime.options
        self.members = Members(
            options.members, options.service_uid, runtime.clock, _POLLS_PER_SECOND, self._changed, self._learn
        )
        self.queue = WaitQueue()
        self.backlog = Backlog(self._serving, lambda: runtime.settings.decode.max_queue)
        self.ejector = Ejector(self._serving, self._changed)
        self.retry_budget = retry.Budget()
        self.inflight = self.requests = 0
        self._budgeted_requests = 0
        self._table: Table | None = None
        self._views: Views | None = None
        self._decode, self._prefill = History(), History()
        self.traffic: TrafficMeter | None = None  # only where there are latency targets
        self._follow_targets()

    @property
    def table(self) -> Table:
        if self._table is None:
            self._table = Table(self.members.by_address.values())
            for history in (self._decode, self._prefill):
                history.index.keep_only([member.state.boot for member in self.members.by_address.values()])
        return self._table

    @property
    def held(self) -> int:
        return self.queue.length + self.backlog.length

    def decode_members(self) -> list[Member]:
        """Usable or not."""
        return [member for member in self.members.by_address.values() if member.state.role == "decode"]

    def views(self) -> Views:
        """Good until the caller's next `await`."""
        last, table, settings = self._views, self.table, self._runtime.settings
        if last is None or last.whole.table is not table or last.whole.settings is not settings:
            whole = Snapshot(table, self._decode, self._prefill, settings)
            self._views = last = Views(whole, self.members.by_address.values())
            self._follow_reports()
        return last

    def note_missing(self, pod: Pod, adapter: str) -> None:
        pod.missing_adapters.add(adapter)
        self._changed()

    def tick(self) -> None:
        self.retry_budget.earn(self.requests - self._budgeted_requests, TICK)
        self._budgeted_requests = self.requests
        self.ejector.tick(monotonic())
        self.backlog.tick()
        self._follow_reports()
        self._follow_targets()
        leaving = self._runtime.settings.leaving
        for member in self.members.by_address.values():
            if member.is_leaving != (member.state.pod in leaving):
                member.is_leaving = not member.is_leaving
                self._changed()
            if member.pool.calls and (member.hung or member.is_leaving):
                self._move_streams(member)
            if member.pool.calls and member.hung:
                self._abort_calls(member)

    def _follow_reports(self) -> None:
        self._decode.follow(self.table.decode.pods, self._runtime.settings)
        self._prefill.follow(self.table.prefill, self._runtime.settings)

    def _follow_targets(self) -> None:
        targets = self._runtime.settings.targets
        if self.traffic and self.traffic.targets == targets:
            self.traffic.fade(monotonic())
        else:
            self.traffic = TrafficMeter(targets, monotonic()) if targets else None

    def _move_streams(self, member: Member) -> None:
        """Those that can be resumed, and only if a pod can take them now."""
        others = [pod for pod in self.table.decode.pods if not pod.is_leaving]
        if not resume_rules.eligible(others, member.state.kv_key, {}, 0.0):
            return
        name, now = member.state.pod or member.address, monotonic()
        for call in list(member.pool.calls):
            if not (call.rewriter and call.rewriter.survives_break()):
                continue
            if not member.hung:
                call.abort(UpstreamError(Cause.LEAVING, f"the node of {name} is going"))
            elif now - call.heard > _SILENT_SECONDS:
                call.abort(_stopped_working(member))

    def _abort_calls(self, member: Member) -> None:
        """A request moves if it has somewhere to go. If not it stays, since a stalled engine may recover."""
        timeout, name = self._runtime.settings.stall_timeout, member.state.pod or member.address
        is_lost = self._runtime.clock.now() - member.seen > timeout
        for call in list(member.pool.calls):
            if not call.sink and self.table.decode.pods:
                call.abort(_stopped_working(member))
            elif is_lost and monotonic() - call.heard > timeout:
                call.abort(UpstreamError(Cause.CLOSED, f"{name} is unreachable"))

    def _serving(self) -> list[Pod]:
        return self.table.decode.pods

    def _changed(self) -> None:
        self._table = None
        self.backlog.pods_changed()
        self.queue.notify()

    def _learn(self, state: MemberState, summaries: set[str]) -> None:
        index = (self._prefill if state.role == "prefill" else self._decode).index
        keys = self._runtime.keys
        for text in summaries:
            if summary := unseal(text, (keys.secret, keys.last_secret)):
                index.learn(read_summary(summary), state.boot)


def _stopped_working(member: Member) -> UpstreamError:
    cause = Cause.STALLED if member.reachable else Cause.CLOSED
    return UpstreamError(cause, f"{member.state.pod or member.address} stopped working")
