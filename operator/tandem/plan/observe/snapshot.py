"""All that one reconcile knows of one service. Every decision is a function of this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property

from tandem.api.faults import Fault
from tandem.api.service import Service
from tandem.api.status import Status
from tandem.kube.objects import Object, revision_of, role_of
from tandem.plan.observe.acceptance import is_exempt
from tandem.plan.observe.finding import Finding
from tandem.plan.observe.nodes import Nodes
from tandem.plan.observe.routers import RouterReports
from tandem.render.image import TandemImage
from tandem.state import CanaryTraffic
from tandem.validate.check import check


@dataclass(frozen=True)
class Snapshot:
    resource: Object  # the InferenceService, for its metadata
    status: Status  # as stored
    accepted: Service | None  # None while the spec is refused
    errors: Sequence[Fault]  # of an accepted spec too, if it is older than the rules that it breaks
    warnings: Sequence[Fault]
    image: TandemImage  # of this operator's routers and sidecars

    now: float = 0.0
    children: Sequence[Object] = ()
    workloads: Sequence[Object] = ()  # Deployments and StatefulSets, with any refusal of their pods
    pods: Sequence[Object] = ()
    pod_events: Sequence[Object] = ()
    nodes: Nodes = None  # those of its pods
    uid_for_pods: str = ""  # what pods know the service by; empty for its own UID
    reports: RouterReports = field(default_factory=RouterReports)
    capacity_freeing: bool = False  # engine pods are draining, or were a moment ago
    autoscaled: Mapping[str, int] = field(default_factory=dict)  # the autoscaler's counts, by role
    missed_targets: Sequence[Finding] = ()
    canary_traffic: CanaryTraffic | None = None  # of all routers

    @classmethod
    def of(cls, resource: Object, image: TandemImage) -> "Snapshot":
        """What the resource itself says. The caller adds the rest of the cluster."""
        checked, status = check(resource), Status.of(resource)
        service = checked.service or (checked.draft if is_exempt(resource, checked, status) else None)
        return cls(resource, status, service, checked.errors, checked.warnings, image)

    @property
    def service(self) -> Service:
        """For the steps that run only on an accepted spec."""
        assert self.accepted, "the spec is refused"
        return self.accepted

    @property
    def service_for_pods(self) -> Service:
        """The service as pod templates are rendered from it."""
        return replace(self.service, uid=self.uid_for_pods or self.service.uid)

    @cached_property
    def pods_by_revision(self) -> Mapping[tuple[str, str], Sequence[Object]]:
        """The key is a role and a revision."""
        found: dict[tuple[str, str], list[Object]] = {}
        for pod in self.pods:
            found.setdefault((role_of(pod), revision_of(pod)), []).append(pod)
        return found

    def events_of(self, pod: Object) -> Sequence[Object]:
        return self._events_by_uid.get(pod["metadata"].get("uid"), ())

    @cached_property
    def _events_by_uid(self) -> Mapping[str, Sequence[Object]]:
        found: dict[str, list[Object]] = {}
        for event in self.pod_events:
            found.setdefault(event["involvedObject"].get("uid", ""), []).append(event)
        return found

    @property
    def generation(self) -> int:
        return int(self.resource["metadata"]["generation"])

    @property
    def timestamp(self) -> str:
        return datetime.fromtimestamp(self.now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
