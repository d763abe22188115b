"""The targets that a service clearly misses, for `status.warnings`.

A warning has no figure, comes only on clear evidence and goes slowly, so a steady service causes no write.
"""

import math
from collections.abc import Collection, Iterator
from typing import Final

from tandem.api.service import Service
from tandem.plan.latency import sizing
from tandem.plan.latency.profile import Profile
from tandem.plan.observe import reasons
from tandem.plan.observe.finding import Finding, Level

_MIN_TO_WARN: Final = 20  # streams
_MIN_TO_KEEP: Final = 2
_DEVIATIONS: Final = 3.0
_MIN_MARGIN: Final = 0.03  # of the share: requests miss in bursts, so many prove less than they seem to
_KEPT_FOR: Final = 900.0  # seconds after the share was last too low
_BEST_MARGIN: Final = 1.1


class Misses:
    def __init__(self, service: Service, on_record: Collection[str], now: float) -> None:
        self._service = service
        possible = (*_warnings(service, "firstToken"), *_warnings(service, "perToken"))
        self.findings = [each for each in possible if each.line() in on_record]
        self._last_missed = dict.fromkeys(("firstToken", "perToken"), now)

    def observe(self, profile: Profile, now: float) -> None:
        self.findings = list(self._findings(profile, now))

    def _findings(self, profile: Profile, now: float) -> Iterator[Finding]:
        traffic, targets = profile.traffic, profile.targets
        for name, target, met, count, best in (
            (
                "firstToken",
                targets.first_token,
                traffic.first_tokens_met,
                traffic.streams,
                sizing.best_first_token,
            ),
            ("perToken", targets.per_token, traffic.per_token_met, traffic.answers, sizing.best_per_token),
        ):
            missed, unreachable = _warnings(self._service, name)
            was_unreachable = unreachable in self.findings
            if met < sizing.SHARE * count and count >= _MIN_TO_KEEP:
                self._last_missed[name] = now
            was_reported = was_unreachable or missed in self.findings
            is_kept = was_reported and now - self._last_missed[name] < _KEPT_FOR
            if target and (is_kept or _is_clearly_missed(met, count)):
                least = best(profile)
                limit = target / _BEST_MARGIN if was_unreachable else target * _BEST_MARGIN
                yield unreachable if (was_unreachable if least is None else least > limit) else missed


def _warnings(service: Service, name: str) -> tuple[Finding, Finding]:
    """They name the target's value, so that one is not taken for a later target's."""
    stated = service.spec.targets
    path = f"spec.targets.{name} ({stated.first_token if name == 'firstToken' else stated.per_token})"
    fix = f"tandem status {service.name} -n {service.namespace} says what would help"
    return (
        Finding(
            Level.TROUBLE,
            reasons.TARGET_MISSED,
            f"{path}: over a tenth of requests lately missed it",
            fix=fix,
        ),
        Finding(
            Level.TROUBLE, reasons.TARGET_UNREACHABLE, f"{path}: no number of replicas can meet it", fix=fix
        ),
    )


def _is_clearly_missed(met: float, count: float) -> bool:
    if count < _MIN_TO_WARN:
        return False
    margin = _DEVIATIONS * math.sqrt(sizing.SHARE * (1 - sizing.SHARE) / count)
    return met / count < sizing.SHARE - max(margin, _MIN_MARGIN)
