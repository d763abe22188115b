"""What `tandem status` shows: the operator's status, with what pods and routers say at this moment."""

import time
from collections.abc import Iterator, Sequence

import msgspec

from tandem.api import names
from tandem.api.status import ConditionType, Status
from tandem.cli.cluster.remote import NOT_OBSERVED
from tandem.kube.objects import (
    Object,
    is_deleting,
    is_observed,
    is_ready,
    name_of,
    revision_of,
    role_of,
    status_of,
)
from tandem.plan.latency.advice import latency_report
from tandem.plan.latency.profile import Profile
from tandem.plan.observe.diagnosis import containers, diagnose_pod
from tandem.plan.observe.finding import Level
from tandem.plan.observe.kv_transfer import broken_pair, current_pairs
from tandem.plan.observe.nodes import lost_since
from tandem.plan.observe.routers import RouterReports
from tandem.plan.observe.snapshot import Snapshot
from tandem.render.image import TandemImage
from tandem.state import Verdict
from tandem.validate.check import check

_ORDER = (*names.ROLES, names.ROUTER)


def report(service: Object, pods: Sequence[Object], reports: RouterReports) -> Object:
    status = status_of(service)
    by_role = {role: [pod for pod in pods if role_of(pod) == role] for role in _ORDER}
    prefills, decodes = ([name_of(p) for p in by_role[role] if not is_deleting(p)] for role in names.ROLES)
    pairs = current_pairs(prefills, decodes, reports)
    problems = list(_problems(service, pods, reports))
    for decode, pair in pairs:
        finding = broken_pair(decode, pair)
        if pair.verdict == Verdict.BROKEN and not any(line.startswith(finding.headline) for line in problems):
            problems.append(finding.line())
    return {
        "name": name_of(service),
        "namespace": service["metadata"]["namespace"],
        "model": service["spec"]["model"]["uri"],
        "engine": (service["spec"].get("engine") or {}).get("type", "vllm"),
        "engineVersion": status.get("engineVersion"),
        "url": status.get("url"),
        "conditions": status.get("conditions", []),
        "pools": {
            role: {"wanted": status[role].get("desired", 0), **status[role]}
            for role in names.ROLES
            if role in status
        },
        "pods": [_pod(pod, reports) for role in _ORDER for pod in by_role[role]],
        "pairs": [{"decode": decode, **msgspec.to_builtins(pair)} for decode, pair in pairs],
        **_latency(service, reports),
        **({"canary": status["rollout"]["canary"]} if "canary" in status.get("rollout", {}) else {}),
        **_adapters(pods, reports),
        "problems": problems,
        "warnings": status.get("warnings", []),
    }


def _latency(resource: Object, reports: RouterReports) -> Object:
    service = check(resource).draft
    if not (service and service.targets):
        return {}
    return {"latency": latency_report(Profile.of(reports.routers, service.targets), service)}


def _adapters(pods: Sequence[Object], reports: RouterReports) -> Object:
    """Each adapter, with the pods that have it in each phase."""
    found: dict[str, dict[str, list[str]]] = {}
    for name in map(name_of, pods):
        member = reports.member(name)
        # Of two versions, the first is the spec's.
        phases = {each.name: each.phase for each in reversed((member and member.adapters) or ())}
        for adapter, phase in phases.items():
            found.setdefault(adapter, {}).setdefault(phase, []).append(name)
    return {"adapters": [{"name": name, **found[name]} for name in sorted(found)]} if found else {}


def _pod(pod: Object, reports: RouterReports) -> Object:
    name = name_of(pod)
    row: Object = {
        "name": name,
        "role": role_of(pod),
        "revision": revision_of(pod) or None,
        "node": pod["spec"].get("nodeName"),
        "state": "ready" if is_ready(pod) else "unready" if containers(pod) else "pending",
        "restarts": sum(container.get("restartCount", 0) for container in containers(pod)),
    }
    if (member := reports.member(name)) and reports.is_reachable(name):
        row["state"] = "ejected" if reports.ejection(name) else member.phase
        row |= {"inflight": member.inflight, "running": member.running, "waiting": member.waiting}
        row["kvUsage"] = member.kv_usage
    elif member and is_ready(pod):
        row["state"] = "unreachable"
    for router in reports.routers:
        if router.pod == name:
            row |= {"inflight": router.inflight, "waiting": router.held}
    if is_deleting(pod):
        row["state"] = "draining"
    if lost_since(pod, None, time.time()) is not None:
        row["state"] = "lost"
    return row


def _problems(service: Object, pods: Sequence[Object], reports: RouterReports) -> Iterator[str]:
    status = Status.of(service)
    if not is_observed(service):
        yield NOT_OBSERVED
    ready = status.condition(ConditionType.READY)
    known = (ready.message or "").splitlines() if ready.status == "False" else []
    yield from known
    # The operator may be down, or have cut its list short.
    snapshot = Snapshot(
        service, status, None, (), (), TandemImage(""), time.time(), pods=pods, reports=reports
    )
    for pod in pods:
        if is_deleting(pod) or any(line.startswith(f"{name_of(pod)}:") for line in known):
            continue
        finding = diagnose_pod(pod, snapshot)
        if finding and finding.level != Level.PROGRESS:
            yield finding.line()
    if reports.error and any(role_of(pod) == names.ROUTER and is_ready(pod) for pod in pods):
        yield f"load and pairs are unknown, since no router could be read: {reports.error}"
