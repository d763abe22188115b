"""Requests and limits that Tandem derives. They fill in what a podTemplate left out, and never contradict it.

Tandem's own containers state limits, since a quota may require them, and a LimitRange's default would kill
a router that is within its budget.
"""

from collections.abc import Mapping
from typing import Final, NamedTuple

from tandem.api.service import Service
from tandem.kube.objects import Object
from tandem.units import amount, quantity


class Range(NamedTuple):
    request: str
    limit: str


_MIN_BODY_BUDGET: Final = 256 << 20
_PROCESS_MEMORY: Final = 100 << 20  # idle, and with the most connections that it accepts
_REQUEST_MARGIN: Final = 28 << 20
_LIMIT_MARGIN: Final = 92 << 20  # for the allocator's slack, and for the processes of lifecycle hooks
_LARGEST_REQUEST: Final = 4 << 30  # a huge maxRequestSize means "no limit", and must still find a node
# The event loop is one thread, so it cannot use up the quota of one core and be throttled.
_CPU: Final = Range("25m", "1")
_STORAGE: Final = "ephemeral-storage"

STEP: Final = {"cpu": _CPU, "memory": Range("64Mi", "256Mi")}


def proxy(service: Service) -> dict[str, Range]:
    """Of a router or a sidecar."""
    request = min(_PROCESS_MEMORY + _body_budget(service) + _REQUEST_MARGIN, _LARGEST_REQUEST)
    return {"cpu": _CPU, "memory": Range(quantity(request), quantity(_peak(service) + _LIMIT_MARGIN))}


def insufficient_memory_limit(service: Service, container: Object) -> str | None:
    """A router's or a sidecar's limit, if requests within maxRequestSize could exceed it."""
    limit = ((container.get("resources") or {}).get("limits") or {}).get("memory")
    return str(limit) if limit and amount(limit) < _peak(service) else None


def _peak(service: Service) -> int:
    """Parsing a body briefly takes twice its size, beyond the budget."""
    return _PROCESS_MEMORY + _body_budget(service) + 2 * _largest_body(service)


def _body_budget(service: Service) -> int:
    return max(_MIN_BODY_BUDGET, 2 * _largest_body(service))


def _largest_body(service: Service) -> int:
    return int(amount(service.spec.router.max_request_size))


def fill_in(pod_spec: Object, container: Object, ranges: Mapping[str, Range]) -> None:
    """A stated `limits: {}` asks for none."""
    if pod_spec.get("resources"):  # a pod's own requests and limits must cover its containers'
        return
    resources = container.setdefault("resources", {})
    is_unlimited = resources.get("limits") == {}
    requests, limits = resources.setdefault("requests", {}), resources.setdefault("limits", {})
    for name, (request, limit) in ranges.items():
        requests.setdefault(name, min(request, limits.get(name, request), key=amount))
        if not is_unlimited:
            limits.setdefault(name, max(limit, requests[name], key=amount))


def request_disk(pod_spec: Object, engine: Object) -> None:
    """The scheduler and node autoscalers do not count an emptyDir's sizeLimit."""
    stated = engine.get("resources", {})
    if any(_STORAGE in stated.get(side, {}) for side in ("requests", "limits")):
        return
    folders = [each.get("emptyDir", {}) for each in pod_spec["volumes"] if each["name"].startswith("tandem-")]
    if size := sum(amount(each.get("sizeLimit", 0)) for each in folders if not each.get("medium")):
        engine.setdefault("resources", {}).setdefault("requests", {})[_STORAGE] = quantity(int(size))
