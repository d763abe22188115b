"""The operator's cache of services, their children, pods and Events.

Children and pods are watched only if they carry Tandem's label. Secrets are never watched.
"""

from collections.abc import Callable, Mapping
from typing import Final

from tandem.api import names
from tandem.controller.kopf_adapter import ServiceCache
from tandem.kube.client import Cluster
from tandem.kube.informer import Store, Watch
from tandem.kube.kinds import CHILDREN, EVENT, POD
from tandem.kube.objects import Key, Object, controller_of, key_of, label, owns, unfinished
from tandem.plan.observe.diagnosis import SETUP_EVENTS
from tandem.plan.observe.node_fit import required_affinity
from tandem.plan.observe.placement import NODE_COMING_EVENTS
from tandem.plan.observe.replicas import WORKLOADS, with_refusal

_MANAGED: Final = {"labelSelector": names.MANAGED}
_FAILED_CREATES: Final = {"fieldSelector": "involvedObject.kind=StatefulSet,reason=FailedCreate"}
_POD_METADATA: Final = (
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "labels",
    "creationTimestamp",
    "deletionTimestamp",
)
_POD_PLACEMENT: Final = ("nodeName", "nodeSelector", "tolerations", "schedulingGates")


class ClusterCache:
    """Covers one namespace, or all. It calls `changed` with each service that needs a reconcile."""

    def __init__(self, cluster: Cluster, namespace: str | None, changed: Callable[[Key], None]) -> None:
        self._changed = changed
        self._services = ServiceCache(cluster, namespace, changed)
        self.stores = {kind: Store(_service_of_child, changed) for kind in CHILDREN}
        self._pods = Store(_service_of_pod, changed)
        # A field selector cannot ask for either of two reasons, so each takes a watch.
        selectors = ("type=Warning", *(f"reason={reason}" for reason in NODE_COMING_EVENTS))
        self._events = {selector: Store(_pod_of_event, self._on_pod_event) for selector in selectors}
        self._failed_creates = Store(_subject_of_event, self._on_failed_create)
        self._child_watches = {
            name: Watch(
                cluster, kind, namespace, _MANAGED, self.stores[name], on_served_change=self._enqueue_all
            )
            for name, kind in CHILDREN.items()
        }
        self.watches = [
            *self._child_watches.values(),
            self._services.watch,
            Watch(cluster, POD, namespace, _MANAGED, self._pods, _trimmed_pod),
            *(
                Watch(cluster, EVENT, namespace, _of_pods(selector), store, _trimmed_event)
                for selector, store in self._events.items()
            ),
            Watch(cluster, EVENT, namespace, _FAILED_CREATES, self._failed_creates, _trimmed_event),
        ]

    @property
    def services(self) -> Mapping[Key, Object]:
        return self._services.services

    def remember(self, service: Object) -> None:
        self._services.remember(service)

    def observed(self, service: Object) -> None:
        self._services.observed(service)

    def forget(self, service: Object) -> None:
        self._services.forget(service)

    def serves(self, kind: str) -> bool:
        """Whether the API server has this kind of child. An optional kind needs another project's CRD."""
        return self._child_watches[kind].is_served

    def children(self, service: Object) -> list[Object]:
        found = (child for store in self.stores.values() for child in store.of(key_of(service)))
        return [child for child in found if owns(service, child)]

    def pods(self, key: Key) -> list[Object]:
        return unfinished(pod for pod in self._pods.of(key) if label(pod, names.SERVICE_LABEL))

    def endpoint_pods(self, key: Key) -> list[Object]:
        return unfinished(pod for pod in self._pods.of(key) if not label(pod, names.SERVICE_LABEL))

    @property
    def is_complete(self) -> bool:
        return all(watch.synced.is_set() for watch in self.watches) and self._services.has_all()

    def events(self, pods: list[Object]) -> list[Object]:
        return [event for pod in pods for event in self._events_of(key_of(pod))]

    def workloads(self, service: Object) -> list[Object]:
        found = (
            child for kind in CHILDREN if kind in WORKLOADS for child in self.stores[kind].of(key_of(service))
        )
        return [
            with_refusal(child, self._failed_creates.of(key_of(child)))
            for child in found
            if owns(service, child)
        ]

    def _enqueue_all(self) -> None:
        for key in self.services:
            self._changed(key)

    def _on_failed_create(self, stateful_set: Key) -> None:
        for event in self._failed_creates.of(stateful_set):
            if service := self.stores["StatefulSet"].group_of(event["involvedObject"].get("uid", "")):
                self._changed(service)

    def _events_of(self, pod: Key) -> list[Object]:
        return [event for store in self._events.values() for event in store.of(pod)]

    def _on_pod_event(self, pod: Key) -> None:
        for event in self._events_of(pod):
            if service := self._pods.group_of(event["involvedObject"].get("uid", "")):
                self._changed(service)


def _of_pods(selector: str) -> dict[str, str]:
    return {"fieldSelector": f"involvedObject.kind=Pod,{selector}"}


def _service_of_pod(pod: Object) -> Key | None:
    name = label(pod, names.SERVICE_LABEL) or label(pod, names.ENDPOINT_LABEL)
    return Key(pod["metadata"]["namespace"], name) if name else None


def _service_of_child(child: Object) -> Key | None:
    owner = controller_of(child)
    if owner.get("apiVersion", "").startswith(f"{names.GROUP}/"):
        return Key(child["metadata"]["namespace"], owner["name"])
    return _service_of_pod(child)


def _pod_of_event(event: Object) -> Key | None:
    return _subject_of_event(event) if event["reason"] in (*SETUP_EVENTS, *NODE_COMING_EVENTS) else None


def _subject_of_event(event: Object) -> Key:
    return Key(event["metadata"]["namespace"], event["involvedObject"].get("name", ""))


def _trimmed_pod(pod: Object) -> Object:
    spec = {
        group: [{"name": entry["name"], "resources": entry.get("resources")} for entry in pod["spec"][group]]
        for group in ("initContainers", "containers")
        if group in pod["spec"]
    }
    status = pod.get("status") or {}
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        for unused in ("volumeMounts", "resources", "allocatedResources", "user", "imageID", "containerID"):
            container.pop(unused, None)
    metadata = {key: pod["metadata"][key] for key in _POD_METADATA if key in pod["metadata"]}
    placement = {key: pod["spec"][key] for key in _POD_PLACEMENT if key in pod["spec"]}
    if affinity := required_affinity(pod):
        placement["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": affinity}}
    return {"kind": "Pod", "metadata": metadata, "spec": spec | placement, "status": status}


def _trimmed_event(event: Object) -> Object:
    return {
        "metadata": {key: event["metadata"][key] for key in ("namespace", "uid", "resourceVersion")},
        "involvedObject": event["involvedObject"],
        "reason": event.get("reason", ""),
        "message": event.get("message", ""),
        "firstTimestamp": event.get("firstTimestamp") or event["metadata"].get("creationTimestamp"),
    }
