"""Why a pod does not serve, or a workload has no pods, in words that lead to the fix."""

import re
from collections.abc import Sequence
from typing import Final

from tandem.api import names
from tandem.kube.objects import (
    Object,
    condition,
    instant,
    is_ready,
    name_of,
    node_of,
    role_of,
    status_of,
    title,
)
from tandem.plan.observe import reasons
from tandem.plan.observe.crashes import exit_finding, last_exit, not_restarted, restart_due
from tandem.plan.observe.driver import with_driver_advice
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.model_steps import step_finding
from tandem.plan.observe.nodes import lost_finding, lost_since
from tandem.plan.observe.placement import scheduler_message, unscheduled_finding
from tandem.plan.observe.replicas import is_worker
from tandem.plan.observe.resource_advice import limit_range_advice, quota_advice
from tandem.plan.observe.router_faults import ejected, unready_for_dns
from tandem.plan.observe.snapshot import Snapshot
from tandem.state import Phase

# Reasons of the kubelet's Events that hold a pod up while its own status says nothing.
SETUP_EVENTS: Final = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")

_PULL_FAILURES: Final = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_IMAGE_SOURCES: Final = {
    names.ENGINE: "spec.engine.image",
    names.CHECK_IMAGE: "the oci:// uri",
    **dict.fromkeys((names.SIDECAR, names.ROUTER, names.DOWNLOAD), "the chart's image values"),
}
_START_FAILURES: Final = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_BACK_OFF: Final = re.compile(r'^Back-off pulling image "[^"]*"(: ErrImagePull: )?')
_ABSENT: Final = re.compile(r'(secret|configmap|persistentvolumeclaim) "[^"]+" not found', re.IGNORECASE)
_ABSENT_REASONS: Final = {
    "secret": reasons.MISSING_SECRET,
    "configmap": reasons.MISSING_CONFIG_MAP,
    "persistentvolumeclaim": reasons.MISSING_CLAIM,
}
_ABSENT_KEY: Final = re.compile(r"couldn't find key \S+ in Secret|non-existent secret key")


def containers(pod: Object) -> list[Object]:
    status = status_of(pod)
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def diagnose_pod(pod: Object, snapshot: Snapshot, capacity_freeing: bool = False) -> Finding | None:
    """None for a pod that serves. `capacity_freeing`: pods of the service are giving up their GPUs."""
    name, reports = name_of(pod), snapshot.reports
    if lost_since(pod, snapshot.nodes, snapshot.now) is not None:  # all else that it says is out of date
        return lost_finding(pod, snapshot.nodes)
    member = reports.member(name)
    if member and member.phase == Phase.STALLED and reports.is_reachable(name):
        headline = f"{name}: engine stalled and is out of rotation"
        return Finding(Level.TROUBLE, reasons.ENGINE_STALLED, headline, member.detail, volatile=True)
    if is_ready(pod) and (role_of(pod) == names.ROUTER or is_worker(pod) or reports.all_use(name)):
        return None
    if found := (
        ejected(pod, reports)
        or unready_for_dns(pod, reports)
        or _unscheduled(pod, snapshot, capacity_freeing)
        or _unstarted(pod, snapshot)
        or _held_up(pod, snapshot.events_of(pod))
        or step_finding(pod, snapshot.now)
    ):
        return found
    for container in containers(pod):
        if (due := restart_due(container)) and snapshot.now >= due:
            return not_restarted(pod, container)
        finished = (container["state"].get("terminated") or {}).get("exitCode") == 0
        finished &= container["name"] not in (names.ENGINE, names.SIDECAR, names.ROUTER)
        if not container.get("ready") and not finished and _is_down_by_exit(pod, container):
            return with_driver_advice(exit_finding(pod, container, member), pod, container, snapshot)
    if member and member.phase == Phase.READY and is_ready(pod) and not reports.is_reachable(name):
        headline = f"{name}: no router can reach it any more, on node {node_of(pod)}"
        return Finding(Level.TROUBLE, reasons.ENGINE_UNREACHABLE, headline)
    if member and member.phase == Phase.STARTING and member.detail:
        return Finding(Level.PROGRESS, reasons.STARTING, f"{name}: starting", member.detail, volatile=True)
    if is_ready(pod):
        return Finding(Level.PROGRESS, reasons.STARTING, f"{name}: ready, but not yet in use by every router")
    return Finding(Level.PROGRESS, reasons.STARTING, f"{name}: not ready yet")


def is_crash_looping(pod: Object) -> bool:
    waiting = ((container["state"].get("waiting") or {}).get("reason") for container in containers(pod))
    return "CrashLoopBackOff" in waiting


def is_quota_refusal(message: str) -> bool:
    """Kubernetes tells it from other refusals only by this word, which may also be in an object's name."""
    return bool(re.search(r" quota(?:[: ]|$)", message))


def is_over_quota(workload: Object) -> bool:
    return is_quota_refusal(_refusal(workload) or "")


def diagnose_workload(workload: Object) -> Finding | None:
    """Pods that were refused leave no trace but the condition ReplicaFailure."""
    if (detail := _refusal(workload)) is None:
        return None
    subject, role = title(workload), role_of(workload)
    if is_over_quota(workload):
        fix = quota_advice(workload, detail)
        return Finding(
            Level.STUCK, reasons.QUOTA_EXCEEDED, f"{subject}: a quota refuses its pods", detail, fix
        )
    if "PodSecurity" in detail:
        fix = (
            f"set these in spec.{role}.podTemplate, "
            "or relax the namespace's label pod-security.kubernetes.io/enforce"
        )
        return Finding(
            Level.STUCK, reasons.POD_SECURITY, f"{subject}: Pod Security refuses its pods", detail, fix
        )
    fix = limit_range_advice(workload, detail)
    return Finding(Level.STUCK, reasons.PODS_REFUSED, f"{subject}: its pods are refused", detail, fix)


def _refusal(workload: Object) -> str | None:
    failure = condition(workload, "ReplicaFailure")
    if failure.get("status") != "True":
        return None
    # Each attempt is under a new name.
    return re.sub(r'^pods? "[^"]*" is forbidden: ', "", failure.get("message", ""), flags=re.IGNORECASE)


def _is_down_by_exit(pod: Object, container: Object) -> bool:
    """An exit says nothing of today's trouble if the pod has been ready since."""
    ended = last_exit(container)
    started = (container["state"].get("running") or {}).get("startedAt")
    unready_since = condition(pod, "Ready").get("lastTransitionTime") or ""
    return bool(ended) and (not started or instant(unready_since) - instant(started) <= 10)


def _unscheduled(pod: Object, snapshot: Snapshot, capacity_freeing: bool) -> Finding | None:
    if condition(pod, "PodScheduled").get("status") != "False":
        return None
    return _missing(pod, scheduler_message(pod)) or unscheduled_finding(pod, snapshot, capacity_freeing)


def _unstarted(pod: Object, snapshot: Snapshot) -> Finding | None:
    for container in containers(pod):
        waiting = container["state"].get("waiting") or {}
        name, detail = container["name"], waiting.get("message", "")
        if waiting.get("reason") in _PULL_FAILURES:
            headline = f"{name_of(pod)}: cannot pull the {name} image {container.get('image', '')}"
            if name == names.CHECK_IMAGE:  # its own image is the sidecar's, which runs by now
                headline = f"{name_of(pod)}: cannot pull the model's image"
            fix = f"check {_IMAGE_SOURCES.get(name, 'the podTemplate')} and spec.imagePullSecrets"
            return Finding(
                Level.STUCK, reasons.IMAGE_PULL, headline, _BACK_OFF.sub("", detail), fix, volatile=True
            )
        if waiting.get("reason") in _START_FAILURES:
            headline = f"{name_of(pod)}: {name} cannot start"
            finding = Finding(Level.STUCK, reasons.CANNOT_START, headline, detail)
            return _missing(pod, detail) or with_driver_advice(finding, pod, container, snapshot)
    return None


def _held_up(pod: Object, events: Sequence[Object]) -> Finding | None:
    if any("waiting" not in container["state"] or last_exit(container) for container in containers(pod)):
        return None
    if condition(pod, "PodReadyToStartContainers").get("status") == "True":
        return None
    messages = sorted(event.get("message", "") for event in events if event["reason"] in SETUP_EVENTS)
    for message in messages:
        if missing := _missing(pod, message):
            return missing
        if "Multi-Attach" in message:
            headline = f"{name_of(pod)}: its volume is attached to another node"
            fix = "it starts once the pod there has gone; a ReadWriteMany claim would not have to wait"
            return Finding(Level.TROUBLE, reasons.VOLUME_IN_USE, headline, message, fix)
    if not messages:
        return None
    return Finding(
        Level.TROUBLE, reasons.SETUP_FAILED, f"{name_of(pod)}: its node cannot set it up", messages[0]
    )


def _missing(pod: Object, message: str) -> Finding | None:
    if absent := _ABSENT.search(message):
        fix = f"create it in namespace {pod['metadata']['namespace']}, or correct its name in the spec"
        return Finding(Level.STUCK, _ABSENT_REASONS[absent[1].lower()], name_of(pod), absent[0], fix)
    if _ABSENT_KEY.search(message):
        fix = "add the key to the Secret, or correct its name in the spec"
        return Finding(Level.STUCK, reasons.MISSING_SECRET, name_of(pod), message, fix)
    return None
