"""The replicas that a pool's targets will call for by the time that a new one could serve."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean, linear_regression
from typing import Final

from tandem.kube.objects import Object, condition, instant, is_ready, role_of
from tandem.plan.latency import sizing
from tandem.plan.latency.profile import Profile
from tandem.state import RouterState, Targets

_EVERY: Final = 5.0  # seconds
_MEAN_OVER: Final = 10.0
_LAG: Final = 45.0  # of that mean and the routers' rates
_TREND_OVER: Final = 900.0  # long, so that a burst is no trend
_LONGEST_START: Final = 900.0  # nothing can be foreseen for longer
_MAX_GROWTH: Final = 1.3


def start_seconds(pods: Sequence[Object], role: str) -> float:
    """The shortest among the pool's ready pods, since one that turned ready again shows too long a time."""
    times = (
        instant(condition(pod, "Ready").get("lastTransitionTime"))
        - instant(pod["metadata"].get("creationTimestamp"))
        for pod in pods
        if role_of(pod) == role and is_ready(pod)
    )
    return min(max(min(times, default=0.0), 0.0), _LONGEST_START)


def replicas_needed(profile: Profile, role: str) -> float | None:
    """Each pool answers for its own causes: prompts where they are computed, and steps on decode."""
    targets, needs = profile.targets, []
    if targets.first_token and role == profile.prompt_role:
        needs.append(sizing.replicas_for_first_token(profile))
    if targets.per_token and role == "decode":
        needs.append(sizing.replicas_for_per_token(profile))
    return max((need for need in needs if need is not None), default=None)


class Forecast:
    def __init__(self, role: str, targets: Targets) -> None:
        self._role, self._targets = role, targets
        self._needs: deque[tuple[float, float]] = deque()  # when, and how many
        self._due = float("-inf")
        self._replicas: float | None = None

    def replicas(self, routers: Sequence[RouterState], start: float, now: float) -> float | None:
        """`start` is how long a replica takes to start. None if the targets call for no particular size."""
        if now >= self._due:
            self._due = now + _EVERY
            need = replicas_needed(Profile.of(routers, self._targets), self._role)
            self._replicas = None if need is None else self._ahead(need, start, now)
        return self._replicas

    def _ahead(self, need: float, start: float, now: float) -> float:
        self._needs.append((now, need))
        while self._needs[0][0] <= now - _TREND_OVER:
            self._needs.popleft()
        level = fmean(each for time, each in self._needs if time > now - _MEAN_OVER)
        if now - self._needs[0][0] < _TREND_OVER / 3:
            return level
        slope = linear_regression([time for time, _ in self._needs], [each for _, each in self._needs]).slope
        return min(level + max(slope, 0.0) * (start + _LAG), level * _MAX_GROWTH)
