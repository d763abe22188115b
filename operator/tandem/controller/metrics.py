"""The operator's Prometheus metrics. Most are read at the scrape, so a deleted service leaves no series."""

from collections import Counter as Tally
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tandem import __version__
from tandem.api import names
from tandem.kube.objects import Object, key_of, status_of

_PREFIX: Final = "tandem_operator_"
_SECONDS: Final = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_ESCAPES: Final = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_REPLICAS: Final = {
    "replicas": ("tandem_service_replicas", "Replicas that exist, of any revision."),
    "ready": ("tandem_service_ready_replicas", "Replicas that take requests."),
    "updated": ("tandem_service_updated_replicas", "Replicas of the target revision."),
}
_CONDITION: Final = "tandem_service_condition"
_OF_SERVICES: Final = ((_CONDITION, "1 for each condition in a service's status."), *_REPLICAS.values())


@dataclass(frozen=True)
class OperatorState:
    """What a scrape reports. The defaults describe a standby."""

    is_leader: bool = False
    queue_depth: int = 0
    failing_services: int = 0
    failing_watches: int = 0
    services: Iterable[Object] = ()  # read once, so that they are never all in memory


class Metrics(Collector):
    def __init__(self, requests: Mapping[tuple[str, int], int] | None = None) -> None:
        self._requests = {} if requests is None else requests
        self._state = OperatorState()
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.polls: Tally[str] = Tally(ok=0, error=0)
        reconciles = Counter(f"{_PREFIX}reconciles", "Passes over a service.", ["result"], registry=registry)
        self.succeeded, self.failed = reconciles.labels("ok"), reconciles.labels("error")
        self.duration, self.waited = (
            Histogram(_PREFIX + name, text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("reconcile_duration_seconds", "The length of a pass."),
                ("queue_wait_seconds", "From a change until its pass begins."),
            )
        )

    def render(self, state: OperatorState | None = None) -> bytes:
        self._state = state or OperatorState()
        try:
            return generate_latest(self._registry) + "".join(_service_series(self._state.services)).encode()
        finally:
            self._state = OperatorState()

    def collect(self) -> Iterator[Metric]:
        state = self._state
        build = GaugeMetricFamily(f"{_PREFIX}build_info", "Always 1.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build
        for name, text, value in (
            ("leader", "1 on the replica that does the work.", state.is_leader),
            ("queue_depth", "Services that wait for a pass.", state.queue_depth),
            ("failing_services", "Services whose last pass failed.", state.failing_services),
            ("failing_watches", "Caches that are not being kept up.", state.failing_watches),
        ):
            yield GaugeMetricFamily(_PREFIX + name, text, value=value)
        requests = CounterMetricFamily(
            f"{_PREFIX}api_requests", "Calls to the API server; 0: no answer.", labels=["method", "status"]
        )
        for (method, status), count in self._requests.items():
            requests.add_metric([method, str(status)], count)
        yield requests
        polls = CounterMetricFamily(f"{_PREFIX}router_polls", "Reads of routers' /state.", labels=["result"])
        for result, count in self.polls.items():
            polls.add_metric([result], count)
        yield polls


def _service_series(services: Iterable[Object]) -> Iterator[str]:
    """Formatted here: at 1,000 services the library would block the event loop for much of a second."""
    lines = {name: [f"# HELP {name} {text}\n# TYPE {name} gauge\n"] for name, text in _OF_SERVICES}
    for service in services:
        labels, status = 'namespace="{}",service="{}"'.format(*key_of(service)), status_of(service)
        for each in status.get("conditions") or ():
            kind, value, reason = (
                each.get(part, "").translate(_ESCAPES) for part in ("type", "status", "reason")
            )
            lines[_CONDITION].append(
                f'{_CONDITION}{{{labels},type="{kind}",status="{value}",reason="{reason}"}} 1\n'
            )
        for count, (name, _) in _REPLICAS.items():
            for role in filter(status.get, names.ROLES):
                lines[name].append(f'{name}{{{labels},role="{role}"}} {status[role].get(count, 0)}\n')
    return map("".join, lines.values())
