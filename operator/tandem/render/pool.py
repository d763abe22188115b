"""A pool, frozen for its ControllerRevision, and the workloads that a frozen pool runs as.

Workloads come from the frozen value alone, so a new release of the operator restarts no engine.
Every release must go on reading every earlier format.
"""

import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from tandem.api import names
from tandem.api.names import Role
from tandem.api.service import Service
from tandem.engines.catalog import needs_prefill
from tandem.kube.objects import Object
from tandem.render import engine_pod, gangs, metadata
from tandem.render.api_keys import KeySecret, with_other_keys
from tandem.render.image import TandemImage
from tandem.render.template import copied, fill
from tandem.units import seconds

FORMAT: Final = 1


class UnknownFormat(Exception):
    """The pool was frozen by a later release, or its ControllerRevision holds something else."""


@dataclass(frozen=True)
class FrozenPool:
    """A typed view of a ControllerRevision's `data`, which is kept whole, with any keys of later releases."""

    data: Object

    def __post_init__(self) -> None:
        if not self.can_read(self.data):
            raise UnknownFormat(
                f"this release cannot read a pool frozen in format {self.data.get('format')!r}"
            )

    @staticmethod
    def can_read(data: Object) -> bool:
        return data.get("format") == FORMAT

    @property
    def role(self) -> str:
        return str(self.data["role"])

    @property
    def revision(self) -> str:
        return str(self.data["revision"])

    @property
    def kv_key(self) -> str:
        return str(self.data["kvKey"])

    @property
    def is_paired(self) -> bool:
        return bool(self.data["paired"])

    @property
    def needs_prefill(self) -> bool:
        return bool(self.data["needsPrefill"])

    @property
    def hardware(self) -> str:
        """Its GPU resource and product. Empty on a CPU."""
        return str(self.data["hardware"])

    @property
    def size(self) -> int:
        """GPUs per replica, or pods where it has none."""
        return int(self.data["size"])

    @property
    def sidecar_image(self) -> str:
        return str(self.data["sidecarImage"])

    @property
    def registry_prefix(self) -> str:
        return str(self.data.get("registryPrefix", ""))

    @property
    def drain_timeout(self) -> float:
        return float(self.data["drainTimeout"])

    @property
    def pod_template(self) -> Object:
        """Not a copy."""
        template: Object = self.data[self._workload_key]["spec"]["template"]
        return template

    @property
    def group_size(self) -> int:
        """The pods of a replica on several nodes; 0 for a Deployment."""
        return int(self.data["statefulSet"]["spec"]["replicas"]) if "statefulSet" in self.data else 0

    @property
    def is_ganged(self) -> bool:
        """Whether a gang scheduler places each replica whole."""
        children = (self.data[self._workload_key], *self.data.get("companions", ()))
        return any(map(gangs.places_whole, children))

    def workload(self) -> Object:
        """A copy of its Deployment, or of the StatefulSet of a replica on several nodes."""
        workload: Object = copied(self.data[self._workload_key])
        return workload

    def companions(self) -> list[Object]:
        """A copy of the Service and any PodGroup that each StatefulSet needs."""
        companions: list[Object] = copied(self.data["companions"])
        return companions

    def with_running_template(self, template: Object) -> "FrozenPool":
        """This revision as an earlier operator rendered it, given the pod template that it runs with."""
        workload, running = self.workload(), template["spec"]
        workload["spec"]["template"] = template
        grace = "terminationGracePeriodSeconds"
        images = {entry["name"]: entry["image"] for entry in running.get("initContainers") or ()}
        changes = {
            self._workload_key: workload,
            "sidecarImage": images.get(names.SIDECAR, self.sidecar_image),
            "drainTimeout": self.data["drainTimeout"] + running[grace] - self.pod_template["spec"][grace],
        }
        return FrozenPool(self.data | changes)

    @property
    def _workload_key(self) -> str:
        return "statefulSet" if "statefulSet" in self.data else "deployment"


def freeze(
    service: Service, role: Role, image: TandemImage, other_secrets: Iterable[KeySecret] = ()
) -> FrozenPool:
    """`other_secrets` hold the API keys of the revisions that this one will run beside."""
    labels, scheduling = engine_pod.labels(service, role), service.spec.scheduling
    revision, nodes = labels[names.REVISION_LABEL], service.pool(role).parallelism.nodes
    name = names.workload(service.name, role, revision)
    own = metadata.child(service, name, labels)
    selector = metadata.selector(service, role) | {names.REVISION_LABEL: revision}
    pod = with_other_keys(engine_pod.pod(service, role, image), other_secrets)
    workload = fill(
        "pool-deployment" if nodes == 1 else "replica-stateful-set",
        metadata=metadata.child(service, name, labels | gangs.labels(scheduling)),
        selector=selector,
        nodes=nodes,
    )
    workload["spec"]["template"] = pod
    frozen: Object = {
        "format": FORMAT,
        "role": role,
        "revision": revision,
        "kvKey": labels[names.KV_KEY_LABEL],
        "engineVersion": service.engine_version,
        "sidecarImage": image.reference,
        "drainTimeout": seconds(service.spec.health.drain_timeout),
        # What the planner must know of a revision that the spec no longer describes.
        "paired": service.transfer is not None,
        "needsPrefill": needs_prefill(service),
        "hardware": " ".join([*service.gpus(role), *filter(None, [service.gpu(role).product])]),
        "size": nodes * (sum(service.gpus(role).values()) or 1),
    }
    if image.registry_prefix:
        frozen["registryPrefix"] = image.registry_prefix
    if nodes == 1:
        return _as_stored(frozen | {"deployment": workload})
    group = gangs.pod_group(scheduling, own, pod, nodes)
    companions = [fill("replica-service", metadata=own, selector=selector), *([group] if group else [])]
    return _as_stored(frozen | {"statefulSet": workload, "companions": companions})


def _as_stored(data: Object) -> FrozenPool:
    """The API server gives 300.0 back as 300, and a hash must not tell the two apart."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return FrozenPool(json.loads(json.dumps(data), parse_float=number))


def controller_revision(frozen: FrozenPool) -> Object:
    return {
        "apiVersion": "apps/v1",
        "kind": "ControllerRevision",
        "metadata": frozen.workload()["metadata"],
        "revision": 1,
        "data": copied(frozen.data),
    }


def workloads(
    frozen: FrozenPool, replicas: int, preferred: Sequence[int] = (), taken: Collection[int] = ()
) -> Iterator[Object]:
    """One Deployment; or on several nodes, for each replica a StatefulSet, its Service and any PodGroup.

    Such replicas have the `preferred` numbers first, and then the lowest that are not `taken`.
    """
    if not frozen.group_size:
        workload = frozen.workload()
        yield workload | {"spec": {"replicas": replicas} | workload["spec"]}
        return
    used = {*preferred, *taken}
    numbers = itertools.chain(preferred, (n for n in itertools.count() if n not in used))
    for number in itertools.islice(numbers, replicas):
        yield from _replica(frozen, number)


def _replica(frozen: FrozenPool, index: int) -> list[Object]:
    stateful_set, companions = frozen.workload(), frozen.companions()
    name = names.replica(stateful_set["metadata"]["name"], index)
    label, pod = {names.REPLICA_LABEL: name}, stateful_set["spec"]["template"]["metadata"]
    for child in (*companions, stateful_set):
        child["metadata"] = child["metadata"] | {"name": name, "labels": child["metadata"]["labels"] | label}
        if child["kind"] == "Service":
            child["spec"]["selector"] |= label
        elif child["kind"] == "PodGroup":
            pod["annotations"] = pod.get("annotations", {}) | {gangs.VOLCANO_GROUP: name}
    pod["labels"] |= label
    stateful_set["spec"]["serviceName"] = name
    stateful_set["spec"]["selector"]["matchLabels"] |= label
    return [*companions, stateful_set]
