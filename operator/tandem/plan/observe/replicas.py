"""A replica is one pod, or a group of pods on several nodes. Its leader stands for a group."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from tandem.api import names
from tandem.kube.objects import (
    Object,
    is_deleting,
    is_observed,
    is_ready,
    label,
    name_of,
    revision_of,
    role_of,
    status_of,
)

WORKLOADS = ("Deployment", "StatefulSet")


def is_worker(pod: Object) -> bool:
    """Whether it is a pod of a group that takes no requests."""
    return label(pod, names.RANK_LABEL) not in ("", "0")


def leaders(pods: Iterable[Object]) -> list[Object]:
    return [pod for pod in pods if not is_worker(pod)]


def group_of(pod: Object) -> str:
    """The name of its StatefulSet. Empty unless its replica is on several nodes."""
    return label(pod, names.REPLICA_LABEL)


def replica_of(pod: Object) -> str:
    """A name that the pods of one replica share."""
    return group_of(pod) or name_of(pod)


def desired(children: Iterable[Object], roles: Collection[str] = names.ROLES) -> Counter[tuple[str, str]]:
    """The replicas that workloads ask for, by role and revision."""
    counts: Counter[tuple[str, str]] = Counter()
    for child in children:
        if child["kind"] in WORKLOADS and role_of(child) in roles:
            replicas = child["spec"].get("replicas", 1) if child["kind"] == "Deployment" else 1
            counts[role_of(child), revision_of(child)] += replicas
    return counts


def ready(pods: Sequence[Object]) -> Counter[tuple[str, str]]:
    """The replicas that take requests, by role and revision. A group that loses a pod is about to drain."""
    breaking = {group_of(pod) for pod in pods if is_deleting(pod)} - {""}
    serving = (pod for pod in leaders(pods) if is_ready(pod) and group_of(pod) not in breaking)
    return Counter((role_of(pod), revision_of(pod)) for pod in serving)


def is_rolling_out(deployment: Object) -> bool:
    """Whether it may still have pods of an earlier template, terminating ones aside."""
    state = status_of(deployment)
    return not is_observed(deployment) or state.get("updatedReplicas", 0) != state.get("replicas", 0)


def with_refusal(workload: Object, events: Sequence[Object]) -> Object:
    """A StatefulSet tells of refused pods only in Events. This adds the condition of a Deployment."""
    own = [event for event in events if event["involvedObject"].get("uid") == workload["metadata"]["uid"]]
    if not own or status_of(workload).get("replicas", 0) >= workload["spec"]["replicas"]:
        return workload
    latest = max(own, key=lambda event: int(event["metadata"]["resourceVersion"]))
    message = latest["message"].partition(" failed error: ")[2] or latest["message"]
    # Each pod is refused in the same words, but for its name.
    message = re.sub(rf"{re.escape(name_of(workload))}-\d+", name_of(workload), message)
    since = latest.get("firstTimestamp") or workload["metadata"].get("creationTimestamp")
    failure = {"type": "ReplicaFailure", "status": "True", "message": message, "lastTransitionTime": since}
    return workload | {"status": status_of(workload) | {"conditions": [failure]}}
