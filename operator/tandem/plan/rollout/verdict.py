"""Whether a rollout has succeeded, is under way, or has failed and is to be rolled back."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final

from tandem.api import names
from tandem.api.status import ConditionType, Failure, RolloutStatus
from tandem.kube.objects import Object, instant, name_of, role_of, status_of
from tandem.plan.observe import reasons
from tandem.plan.observe.crashes import last_exit
from tandem.plan.observe.diagnosis import containers
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.kv_transfer import broken_pair, current_pairs
from tandem.plan.observe.nodes import disrupted_at
from tandem.plan.observe.placement import gates, is_waiting
from tandem.plan.observe.replicas import group_of
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.canary.progress import CanaryProgress, as_failed, canary_progress, no_canary_capacity
from tandem.plan.rollout.children import Plan
from tandem.plan.rollout.count_pods import by_replica, pool_revision
from tandem.plan.rollout.counts import RevisionCounts
from tandem.plan.rollout.planner import Stall
from tandem.plan.rollout.readiness import Readiness
from tandem.state import Verdict

# A sidecar tries a broken hand-off several times in this long.
BROKEN_FOR: Final = 20.0
# A registry may come back, and a Secret may be on its way.
UNSTARTED_FOR: Final = 180.0
_UNSTARTED: Final = (
    reasons.IMAGE_PULL,
    reasons.CANNOT_START,
    reasons.MISSING_SECRET,
    reasons.MISSING_CONFIG_MAP,
    reasons.MISSING_CLAIM,
)
# Routers try an ejected engine several times in this long.
EJECTED_FOR: Final = 60.0
_MAY_PASS: Final = (*_UNSTARTED, reasons.ENGINE_EJECTED)
# Once they have repeated. A cut download has until the deadline, since each try keeps its whole files.
_FATAL: Final = (
    reasons.CRASH_LOOP,
    reasons.OOM_KILLED,
    reasons.MODEL_ACCESS_DENIED,
    reasons.MODEL_NOT_FOUND,
    reasons.DOWNLOAD_FAILED,
)
# A Secret reaches each pod in its own time, so a refused key says nothing of a revision.
_KEY_REFUSED: Final = re.compile(r"\b401\b")


@dataclass(frozen=True)
class RolloutVerdict:
    last_good: Mapping[str, str]  # from now on, by role
    record: RolloutStatus | None = None  # a `failure` in it makes the next reconcile roll back
    causes: Sequence[Finding] = ()  # these explain the pods' own findings, and so come before them
    notes: Sequence[Finding] = ()
    engine: tuple[str | None, str | None] = (None, None)  # the type and version that the service keeps


def decide_rollout(snapshot: Snapshot, plan: Plan | None, readiness: Readiness) -> RolloutVerdict:
    status, service = snapshot.status, snapshot.accepted
    verdict = (
        _verdict(snapshot, plan, readiness) if plan else RolloutVerdict(status.last_good, status.rollout)
    )
    # A spec that states no version keeps the recorded one, so that must be one that has run and worked.
    is_unproven = plan and verdict.last_good and verdict.last_good != plan.rollout.spec_revisions
    if not service or ((readiness.is_blocked or is_unproven) and status.engine_version is not None):
        return replace(verdict, engine=(status.engine_type, status.engine_version))
    return replace(verdict, engine=(service.spec.engine.type, service.engine_version))


def time_to_deadline(snapshot: Snapshot, record: RolloutStatus | None) -> float | None:
    """In seconds, if its clock is running."""
    if not record or not record.last_progress_time or record.failure:
        return None
    left = instant(record.last_progress_time) + snapshot.service.rollout_deadline - snapshot.now
    return left if left > 0 else None


def _verdict(snapshot: Snapshot, plan: Plan, readiness: Readiness) -> RolloutVerdict:
    rollout, is_blocked = plan.rollout, readiness.is_blocked
    before = snapshot.status.rollout
    before = before if before and before.attempt == rollout.attempt else None
    stall = None if is_blocked else plan.stall
    stalls: list[Finding] = []
    if stall:
        stalls.append(no_canary_capacity(snapshot, stall) if rollout.canary else _no_capacity(plan, stall))
    if rollout.is_rolled_back and before and before.failure:
        return RolloutVerdict(rollout.last_good, before, [_rolled_back(plan, before.failure), *stalls])
    if rollout.last_good == rollout.spec_revisions or (not is_blocked and _has_succeeded(plan, readiness)):
        return RolloutVerdict(rollout.spec_revisions, None, stalls)

    canary = canary_progress(snapshot, plan, is_blocked=is_blocked)
    record = _next_record(snapshot, plan, readiness, before or RolloutStatus(attempt=rollout.attempt), canary)
    waits = [] if is_blocked else [each for each in (canary.failure, canary.finding) if each]
    if snapshot.reports.pending:
        untimed = RolloutStatus(attempt=record.attempt, most_ready=record.most_ready, canary=record.canary)
        return RolloutVerdict(rollout.last_good, before or untimed, waits)
    overdue = _overdue(snapshot, record, readiness)
    cause = next(_definite_failures(snapshot, plan, readiness, record), canary.failure or overdue)
    if cause and rollout.can_roll_back and not is_blocked:
        message = replace(cause, fix="").line() if cause.fix_needs_pod else cause.line()
        failure = Failure(reason=cause.reason, message=message)
        record = record.model_copy(update={"failure": failure, "canary": as_failed(record.canary)})
        return RolloutVerdict(rollout.last_good, record, [_rolled_back(plan, failure)])
    notes = [replace(overdue, detail="")] if overdue else []
    # While it starts, its pods' own findings say more.
    first, last = (waits, notes) if canary.is_holding or canary.failure else ([], [*notes, *waits])
    return RolloutVerdict(rollout.last_good, record, [*stalls, *first], last)


def _next_record(
    snapshot: Snapshot, plan: Plan, readiness: Readiness, before: RolloutStatus, canary: CanaryProgress
) -> RolloutStatus:
    changed = _changed(plan)
    pods = [pod for rev in changed for pod in snapshot.pods_by_revision.get(rev.id, ())]
    ready, most_ready, since = sum(rev.ready for rev in changed), before.most_ready, before.last_progress_time
    # A replica that was evicted or lost has to load again, which is no fault of its revision.
    if since and any(disrupted_at(pod, snapshot.nodes, snapshot.now) > instant(since) for pod in pods):
        most_ready, since = ready, None
    is_timed = not (readiness.is_blocked or canary.is_holding or canary.failure) and _is_timed(
        snapshot, plan, pods
    )
    findings = (readiness.pod_findings.get(name_of(pod)) for pod in pods)
    is_failing = any(finding and finding.reason in _MAY_PASS for finding in findings)
    return RolloutStatus(
        attempt=before.attempt,
        most_ready=max(ready, most_ready),
        last_progress_time=((ready <= most_ready and since) or snapshot.timestamp) if is_timed else None,
        failing_since=(before.failing_since or snapshot.timestamp) if is_failing else None,
        canary=canary.record,
    )


def _changed(plan: Plan) -> list[RevisionCounts]:
    return [rev for rev in plan.new if plan.rollout.last_good.get(rev.role) != rev.revision]


def _has_succeeded(plan: Plan, readiness: Readiness) -> bool:
    targets = plan.rollout.pools
    if plan.old or plan.rollout.canary:
        return False
    if not targets["decode"].replicas:  # nothing has been tried, so what is known to be good is kept
        return not plan.rollout.last_good
    healthy = {rev.role: rev.proven if plan.rollout.is_paired else rev.ready for rev in plan.new}
    # An unschedulable replica says nothing against its revision.
    return not readiness.findings or (
        all(healthy[role] for role, target in targets.items() if target.replicas)
        and all(healthy[rev.role] == rev.scheduled for rev in _changed(plan))
    )


def _is_timed(snapshot: Snapshot, plan: Plan, new_pods: Sequence[Object]) -> bool:
    """Not while it waits for something other than its own pods, unless that has cost it a replica."""
    targets, new, reports = plan.rollout.pools, plan.rollout.revisions, snapshot.reports
    if reports.lacks_keys or reports.is_dns_failing or any(is_waiting(pod, snapshot) for pod in new_pods):
        return False
    if not targets["decode"].replicas or any(rev.draining for rev in plan.revisions if rev.id not in new):
        return False
    good = [rev for rev in plan.revisions if plan.rollout.last_good.get(rev.role) == rev.revision]
    is_intact = all(rev.desired >= targets[rev.role].replicas for rev in good if rev.role in targets)
    return not (is_intact and (plan.stall or any(map(gates, new_pods))))


def _overdue(snapshot: Snapshot, record: RolloutStatus, readiness: Readiness) -> Finding | None:
    if not record.last_progress_time or time_to_deadline(snapshot, record):
        return None
    worst = min(readiness.pod_findings.values(), key=lambda finding: finding.level, default=None)
    limit = snapshot.service.rollout_deadline
    headline = f"no new replica has turned healthy for {limit:g}s (spec.rollout.deadline)"
    return Finding(Level.STUCK, reasons.DEADLINE_EXCEEDED, headline, worst.line() if worst else "")


def _definite_failures(
    snapshot: Snapshot, plan: Plan, readiness: Readiness, record: RolloutStatus
) -> Iterator[Finding]:
    """Failures for which a rollout does not wait out its deadline."""
    groups, now = by_replica(readiness.pods), snapshot.now
    for rev in _changed(plan):
        failures = [
            cause
            for replica in groups.get(rev.id, ())
            if (
                cause := _lasting_trouble(replica, readiness, record, now) or _crash(replica, plan, readiness)
            )
        ]
        if len(failures) >= rev.ready:  # one bad node among many good ones is not the revision's fault
            yield from failures

    transfer = snapshot.status.condition(ConditionType.KV_TRANSFER)
    has_lasted = transfer.status == "False" and now - instant(transfer.last_transition_time) >= BROKEN_FOR
    has_lasted &= not snapshot.reports.lacks_keys
    if has_lasted and any(rev.ready and not rev.proven for rev in _changed(plan)):
        pods = {
            rev.role: [name_of(pod) for pod in readiness.pods if pool_revision(pod) == rev.id]
            for rev in plan.new
        }
        for decode, pair in current_pairs(pods.get("prefill", ()), pods["decode"], snapshot.reports):
            if pair.verdict == Verdict.BROKEN and not _KEY_REFUSED.search(pair.detail):
                yield broken_pair(decode, pair)


def _lasting_trouble(
    replica: Sequence[Object], readiness: Readiness, record: RolloutStatus, now: float
) -> Finding | None:
    for pod in replica:
        finding = readiness.pod_findings.get(name_of(pod))
        if finding is None or finding.reason not in _MAY_PASS:
            continue
        started = instant(status_of(pod).get("startTime") or pod["metadata"].get("creationTimestamp"))
        since = max(instant(record.failing_since), started)
        limit = EJECTED_FOR if finding.reason == reasons.ENGINE_EJECTED else UNSTARTED_FOR
        if finding.reason == reasons.IMAGE_PULL and started:
            # The kubelet shows the failure until the next pull ends, which may take longer.
            limit += 2 * (since - started)
        if now - since >= limit:
            return finding
    return None


def _crash(replica: Sequence[Object], plan: Plan, readiness: Readiness) -> Finding | None:
    findings = [(pod, found) for pod in replica if (found := readiness.pod_findings.get(name_of(pod)))]
    if any(finding.reason == reasons.NODE_LOST for _, finding in findings):
        return None
    for pod, finding in findings:
        looping = finding.level == Level.STUCK and finding.reason in _FATAL
        if (looping or finding.reason == reasons.ENGINE_RESTARTED) and _had_its_group(pod, replica, plan):
            return finding
    return None


def _had_its_group(pod: Object, replica: Sequence[Object], plan: Plan) -> bool:
    """Whether the run that ended had today's pods beside it. An engine that loses one stalls or exits."""
    if not group_of(pod):
        return True
    starts = [status_of(each).get("startTime") for each in replica]
    if len(replica) < plan.frozen[role_of(pod)].group_size or not all(starts):
        return False
    began = max((last_exit(each).get("startedAt") or "" for each in containers(pod)), default="")
    return not began or instant(began) >= max(map(instant, starts))


def _rolled_back(plan: Plan, failure: Failure) -> Finding:
    good, failed = plan.rollout.last_good, plan.rollout.spec_revisions
    moves = [
        f"{role} from {failed.get(role, 'none')} to {good.get(role, 'none')}"
        for role in names.ROLES
        if good.get(role) != failed.get(role)
    ]
    fix = "correct or revert the spec, or try again with tandem restart"
    return Finding(
        Level.STUCK, reasons.ROLLED_BACK, f"rolled back {' and '.join(moves)}", failure.message, fix
    )


def _no_capacity(plan: Plan, stall: Stall) -> Finding:
    target = plan.rollout.pools.get(stall.role)
    path = f"spec.{stall.role}.rollout" if target else "spec.rollout"
    no_surge = target and not target.max_surge
    lack = "maxSurge is 0" if no_surge else "there is no capacity for a new replica"
    more = "raise maxSurge" if no_surge else "add capacity"
    fix = f"{more}, or set maxUnavailable: {stall.max_unavailable} in {path}"
    if stall.outage:
        headline = f"{stall.role}: {lack}, and the service would go down without its last old one"
        return Finding(Level.STUCK, reasons.NO_CAPACITY, headline, fix=f"{fix} to accept an outage")
    headline = f"{stall.role}: {lack}, and no more old ones can be spared"
    return Finding(Level.STUCK, reasons.NO_CAPACITY, headline, fix=fix)
