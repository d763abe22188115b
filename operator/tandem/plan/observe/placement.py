"""Why a pod has no node: whether capacity is on its way, and whether giving up an old replica would help."""

import re
from collections.abc import Sequence
from typing import Final

from tandem.api import names
from tandem.kube.objects import (
    Object,
    condition,
    instant,
    is_deleting,
    name_of,
    node_of,
    revision_of,
    role_of,
)
from tandem.plan.observe import reasons
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.node_fit import misfit
from tandem.plan.observe.nodes import lost_since
from tandem.plan.observe.snapshot import Snapshot
from tandem.units import seconds

# The reasons of the Events by which cluster-autoscaler and Karpenter tell a pod that a node is coming.
NODE_COMING_EVENTS: Final = ("TriggeredScaleUp", "Nominated")
NODE_COMES_WITHIN: Final = 900.0  # cluster-autoscaler's own limit
AUTOSCALER_ANSWERS_WITHIN: Final = 30.0
KUEUE_ADMITS_WITHIN: Final = 60.0

_KUEUE_GATE: Final = "kueue.x-k8s.io/admission"
_CLAIM_ON_ITS_WAY: Final = ("unbound immediate PersistentVolumeClaims", "waiting for ephemeral volume")
# What deleting another pod may cure, in the words of the default scheduler, of DRA and of Volcano.
_NO_CAPACITY: Final = re.compile(
    r"Insufficient |Too many pods|anti-affinity rules|free ports|cannot allocate all claims"
    r"|pod group is not ready|tasks in gang"
)


def gates(pod: Object) -> list[str]:
    return [gate["name"] for gate in pod["spec"].get("schedulingGates") or ()]


def is_refused(pod: Object) -> bool:
    """Whether the scheduler has found no node for it, or Kueue no quota."""
    is_unschedulable = condition(pod, "PodScheduled").get("reason") == "Unschedulable"
    return not node_of(pod) and (is_unschedulable or _KUEUE_GATE in gates(pod))


def scheduler_message(pod: Object) -> str:
    message = condition(pod, "PodScheduled").get("message", "")
    return re.split(r"\s(?:no new claims to deallocate|still not schedulable|preemption:)", message)[0]


def waits_until(pod: Object, snapshot: Snapshot) -> float:
    """Until when a refused pod is left to wait for capacity; else 0."""
    if not is_refused(pod):
        return 0.0
    refusal = condition(pod, "PodScheduled").get("lastTransitionTime")
    since = instant(refusal or pod["metadata"].get("creationTimestamp"))
    stated = snapshot.accepted.spec.rollout.wait_for_capacity if snapshot.accepted else None
    if gates(pod):
        return since + max(seconds(stated or 0), KUEUE_ADMITS_WITHIN)
    if stated is not None:
        return since + seconds(stated)
    if events := _node_coming_events(pod, snapshot):
        return max(since, min(instant(each.get("firstTimestamp")) for each in events)) + NODE_COMES_WITHIN
    is_in_cloud = any(node["spec"].get("providerID") for node in (snapshot.nodes or {}).values())
    return since + AUTOSCALER_ANSWERS_WITHIN if is_in_cloud else 0.0


def is_waiting(pod: Object, snapshot: Snapshot) -> bool:
    return snapshot.now < waits_until(pod, snapshot)


def needs_capacity(replica: Sequence[Object], snapshot: Snapshot) -> bool:
    """Whether it has waited long enough, and could take the place of an old replica of its pool.

    Volcano gives the cause only to the pod of a gang that it tried, so every refused pod must agree.
    """
    refused = list(filter(is_refused, replica))
    if not refused or any(is_waiting(pod, snapshot) or not _lacks_capacity(pod) for pod in refused):
        return False
    return not obstacle(refused[0], role_of(refused[0]), snapshot)


def obstacle(pod: Object, role: str, snapshot: Snapshot) -> str:
    """Why removing a replica of `role` might not let `pod` be scheduled. Empty if it would.

    A ReplicaSet chooses which replica goes, so the node of every one must suit the pod.
    """
    others = (
        other
        for pool, pods in snapshot.pods_by_revision.items()
        if pool[0] == role and pool != (role_of(pod), revision_of(pod))
        for other in pods
        if node_of(other) and not is_deleting(other)
        if lost_since(other, snapshot.nodes, snapshot.now) is None
    )
    return next(filter(None, (misfit(pod, other, snapshot.nodes) for other in others)), "")


def unscheduled_finding(pod: Object, snapshot: Snapshot, capacity_freeing: bool) -> Finding:
    name, role, detail = name_of(pod), role_of(pod), scheduler_message(pod)
    if not is_refused(pod) or (gates(pod) and role == names.ROUTER):
        return _held_back(pod, detail)
    if any(words in detail for words in _CLAIM_ON_ITS_WAY):
        fix = "if it stays so, see kubectl describe pvc"
        return Finding(Level.TROUBLE, reasons.UNBOUND_CLAIM, f"{name}: waiting for a volume", detail, fix)
    cause = obstacle(pod, role, snapshot) if _lacks_capacity(pod) else ""
    if capacity_freeing and _lacks_capacity(pod) and not cause and not is_waiting(pod, snapshot):
        return Finding(Level.PROGRESS, reasons.SCHEDULING, f"{name}: waiting for old pods to free capacity")
    if gates(pod):
        fix = "if it stays so, raise the quota of its ClusterQueue, or check spec.scheduling.queue"
        return Finding(Level.PROGRESS, reasons.WAITING_FOR_CAPACITY, f"{name}: waiting for Kueue", cause, fix)
    if is_waiting(pod, snapshot):
        awaited = "a node that is on its way" if _node_coming_events(pod, snapshot) else "capacity"
        return Finding(Level.PROGRESS, reasons.WAITING_FOR_CAPACITY, f"{name}: waiting for {awaited}", detail)
    fix = f"check spec.gpu and the node selectors and tolerations in spec.{role}.podTemplate"
    if cause:
        fix = f"no old replica is given up for it, since {cause}; {fix}, add capacity, or set maxUnavailable"
    elif _lacks_capacity(pod):
        fix = f"free or add capacity, or ask for less in spec.{role}"
    return Finding(Level.STUCK, reasons.UNSCHEDULABLE, f"{name}: no node can take it", detail, fix)


def _held_back(pod: Object, detail: str) -> Finding:
    headline, fix = f"{name_of(pod)}: waiting to be scheduled", ""
    if held := gates(pod):
        detail = f"it has the scheduling gate {', '.join(held)}"
        if role_of(pod) != names.ROUTER:
            fix = "if that waits for a quota which old pods fill, set maxUnavailable in spec.rollout"
        elif _KUEUE_GATE in held:
            fix = "a LocalQueue named default takes routers too: give it quota for them, or rename it"
    return Finding(Level.PROGRESS, reasons.SCHEDULING, headline, detail, fix)


def _lacks_capacity(pod: Object) -> bool:
    """Not a pod that no node would take even if it were empty."""
    return bool(gates(pod) or _NO_CAPACITY.search(scheduler_message(pod)))


def _node_coming_events(pod: Object, snapshot: Snapshot) -> list[Object]:
    return [event for event in snapshot.events_of(pod) if event["reason"] in NODE_COMING_EVENTS]
