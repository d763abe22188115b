"""A service's engines as its routers see them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tandem.state import (
    AdapterPhase,
    CanaryTraffic,
    MemberState,
    MemberView,
    Phase,
    RouterState,
    Timings,
    Verdict,
)


class PodUsage(NamedTuple):
    """What a pod holds, and so what removing it would lose."""

    requests: int = 0
    cached_tokens: int = 0


@dataclass(frozen=True)
class RouterReports:
    routers: Sequence[RouterState] = ()  # those that are ready, and answered
    error: str = ""  # why none did
    pending: bool = False  # they have yet to be asked
    unready: Mapping[str, RouterState] = field(default_factory=dict)  # by pod. They only tell why
    serve_another: bool = False  # none did, and some answered for another service
    usage: Mapping[str, PodUsage] = field(default_factory=dict)  # by pod, as of the last poll

    def usage_of(self, pod: str) -> PodUsage:
        return self.usage.get(pod, PodUsage())

    @property
    def lacks_keys(self) -> bool:
        """Whether a router asks clients for a key, and has none in its own file."""
        return any(router.keys and not router.keys.usable for router in self.routers)

    @property
    def is_dns_failing(self) -> bool:
        return any(router.dns_error for router in (*self.routers, *self.unready.values()))

    def ejection(self, pod: str) -> str:
        """Why a router has ejected an engine that would otherwise serve. Empty if none has."""
        views = (_view(router, pod) for router in self.routers if _uses(router, pod))
        return next((view.ejected for view in views if view and view.ejected), "")

    def member(self, pod: str) -> MemberState | None:
        """What was last read from a pod, by the router with the worst view of it."""
        views = [view for router in self.routers if (view := _view(router, pod))]
        # An unreachable member's state is old, so any fresh one is better.
        return min(views, key=lambda view: (not view.reachable, *_health(view))).state if views else None

    def is_reachable(self, pod: str) -> bool:
        return any((view := _view(router, pod)) and view.reachable for router in self.routers)

    def is_loading_adapters(self, pod: str) -> bool:
        member = self.member(pod)
        return any(each.phase == AdapterPhase.LOADING for each in (member and member.adapters) or ())

    def all_use(self, pod: str) -> bool:
        return all(_uses(router, pod) for router in self.routers) and not self.ejection(pod)

    def any_uses(self, pod: str) -> bool:
        """Even if it is ejected: it would be used again, were it the last."""
        return any(_uses(router, pod) for router in self.routers)

    def each_uses_one_of(self, pods: Sequence[str]) -> bool:
        return all(any(_uses(router, pod) for pod in pods) for router in self.routers)


def serving_members(routers: Sequence[RouterState]) -> list[MemberState]:
    """Every router reports each member's whole load, so one report of each is enough."""
    views = (view for router in routers for view in router.members if view.reachable)
    return list({view.state.pod: view.state for view in views if view.state.phase == Phase.READY}.values())


def usage_by_pod(router: RouterState) -> dict[str, PodUsage]:
    states = (view.state for view in router.members if view.reachable)
    return {each.pod: PodUsage(each.inflight, min(each.written_tokens, each.cache_tokens)) for each in states}


def without_load(router: RouterState) -> RouterState:
    """Only what status is made from, so that two answers differ only if status may."""
    members = (
        MemberView(
            reachable=view.reachable,
            ejected=view.ejected,
            state=MemberState(
                pod=view.state.pod,
                role=view.state.role,
                kv_key=view.state.kv_key,
                boot=view.state.boot,
                phase=view.state.phase,
                detail=view.state.detail,
                restarts=view.state.restarts,
                restart_cause=view.state.restart_cause,
                offloaded_bytes=min(view.state.offloaded_bytes, 1),
                pairs=view.state.pairs,
                needs_prefill=view.state.needs_prefill,
                adapters=view.state.adapters,
                capabilities=view.state.capabilities,
                timings=view.state.timings and Timings(),
            ),
        )
        for view in router.members
    )
    in_order = tuple(sorted(members, key=lambda view: view.state.pod))
    canary = router.canary and CanaryTraffic(router.canary.attempt)
    return RouterState(
        pod=router.pod, members=in_order, keys=router.keys, dns_error=router.dns_error, canary=canary
    )


def _view(router: RouterState, pod: str) -> MemberView | None:
    # A pod whose sandbox was made anew is listed under two addresses for a while.
    views = (view for view in router.members if view.state.pod == pod)
    return max(views, key=lambda view: view.reachable, default=None)


def _uses(router: RouterState, pod: str) -> bool:
    view = _view(router, pod)
    return view is not None and view.reachable and view.state.phase == Phase.READY


def _health(view: MemberView) -> tuple[bool, int]:
    return view.state.phase == Phase.READY, sum(pair.verdict == Verdict.PROVEN for pair in view.state.pairs)
