"""Rules for `rollout`, `autoscale` and `targets`."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, warning
from tandem.api.rollout import SIZED_TWICE, Budget
from tandem.api.service import Service
from tandem.units import seconds

_SUSPICIOUS_SECONDS: Final = 10  # other operators take their targets in milliseconds


def a_rollout_can_move(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        if service.rollout_budget(role) == (0, 0):
            owner = "spec" if service.pool(role).rollout == Budget() else f"spec.{role}"
            reason = "and maxSurge are both 0, so no replica could ever be replaced"
            yield Fault(f"{owner}.rollout.maxUnavailable", reason, "raise one of them")
    if not service.rollout_deadline:
        yield Fault("spec.rollout.deadline", "must be above zero", "write a duration such as 40m")


def a_canary_can_run(service: Service) -> Iterator[Fault]:
    if (canary := service.spec.rollout.canary) is None:
        return
    if not service.spec.router.replicas:
        reason = "gets its share from routers, and router.replicas is 0"
        yield Fault("spec.rollout.canary", reason, "run a router, or remove it")
    if canary.duration is not None and not seconds(canary.duration):
        yield Fault("spec.rollout.canary.duration", "must be above zero", "write a duration such as 10m")
    for role in service.roles:
        pool = service.pool(role)
        if not (service.rollout_budget(role)[0] or pool.autoscale) and pool.replicas == 1:
            reason = f"runs beside the one {role} replica, though maxSurge is 0"
            yield warning("spec.rollout.canary", reason, "raise maxSurge or replicas")


def autoscale_is_coherent(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        pool, path = service.pool(role), f"spec.{role}.autoscale"
        if (scale := pool.autoscale) is None:
            continue
        if pool.replicas != 1:
            reason, _, fix = SIZED_TWICE.partition("; ")
            yield Fault(f"spec.{role}.replicas", reason, fix)
        if scale.min > scale.max:
            yield Fault(f"{path}.min", "is above max", "lower it")
        if role == "decode" and scale.target_tokens:
            yield Fault(f"{path}.targetTokens", "only prefill scales on tokens", "use targetRequests")
        if seconds(scale.scale_down_delay) < 5:
            reason = "is below 5s, and the pool would shrink between two readings"
            yield Fault(f"{path}.scaleDownDelay", reason, "write a duration such as 5m")
        if not service.spec.router.replicas:
            reason = "reads the load from routers, and router.replicas is 0"
            yield Fault(path, reason, "run a router, or use replicas with an HPA")
        slots, queue = pool.batching.max_sequences, pool.batching.max_queue
        if slots and scale.target_requests and scale.target_requests * 1.1 >= slots + queue:
            reason = f"is never passed, since a replica refuses requests beyond {slots + queue}"
            yield warning(f"{path}.targetRequests", reason, "lower it")
    if not seconds(service.spec.router.wake_timeout):
        yield Fault("spec.router.wakeTimeout", "must be above zero", "write a duration such as 10m")


def targets_can_be_measured(service: Service) -> Iterator[Fault]:
    spec = service.spec
    for name, value, example in (
        ("firstToken", spec.targets.first_token, "2s"),
        ("perToken", spec.targets.per_token, "50ms"),
    ):
        path = f"spec.targets.{name}"
        if value is None:
            continue
        if not seconds(value):
            yield Fault(path, "must be above zero", f"write a duration such as {example}")
        elif spec.model.task != "generate":
            yield Fault(path, f"is for generated text, and model.task is {spec.model.task}", "remove it")
        elif not spec.router.replicas:
            yield Fault(
                path, "is measured by routers, and router.replicas is 0", "run a router, or remove it"
            )
        elif isinstance(value, int) and value >= _SUSPICIOUS_SECONDS:
            yield warning(path, f"{value} means {value} seconds", f"write a unit, as in {value}ms")


RULES: Final = (a_rollout_can_move, a_canary_can_run, autoscale_is_coherent, targets_can_be_measured)
