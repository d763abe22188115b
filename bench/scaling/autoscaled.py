"""A service on paper under the operator's own scaler."""

from collections.abc import Sequence

from bench.scaling.azure import Request
from bench.scaling.service import ROLES, Hardware, Outcome, PaperService, Sizes
from tandem.api.rollout import Autoscale
from tandem.plan.rollout.autoscale import Policy, Scaler
from tandem.state import RouterState, Targets
from tandem.units import seconds

_DEFAULTS = Autoscale(max=64)


def autoscaled(
    requests: Sequence[Request],
    targets: Targets,
    hardware: Hardware,
    first: Sizes,
    *,
    knows_targets: bool = True,
) -> Outcome:
    limits = _DEFAULTS.min, _DEFAULTS.max, seconds(_DEFAULTS.scale_down_delay)
    scalers = {
        role: Scaler(Policy(role, *limits, targets=targets if knows_targets else None), first[role])
        for role in ROLES
    }

    def control(state: RouterState, now: float) -> Sizes:
        for scaler in scalers.values():
            scaler.start_seconds = hardware.start_seconds
            scaler.observe([state], now)
        return {role: scaler.count for role, scaler in scalers.items()}

    return PaperService(requests, targets, hardware).run(first, control)
