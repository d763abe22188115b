"""The pure part of a reconcile: a snapshot in; the writes, the status and the next wake-up out.

A rollback and a new replica count are decided here, but only recorded in status. The next reconcile reads
them back and acts on them, so an operator that dies in between forgets nothing that it has begun.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from tandem.api.status import Status
from tandem.kube.objects import is_deleting
from tandem.plan.observe.finding import Finding
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.observe.timers import next_change
from tandem.plan.rollout.autoscale import next_sizes
from tandem.plan.rollout.children import Plan, plan_children
from tandem.plan.rollout.drains import Stage
from tandem.plan.rollout.readiness import assess_readiness
from tandem.plan.rollout.verdict import decide_rollout, time_to_deadline
from tandem.plan.status import blockers
from tandem.plan.status.build import build_status
from tandem.plan.status.events import Event
from tandem.render.pool import UnknownFormat

# While a rollout waits, some of what it goes by changes with time alone.
ROLLOUT_TICK: Final = 5.0
STALLED_TICK: Final = 60.0


@dataclass(frozen=True)
class Attempt:
    """A plan, and what stood in its way."""

    plan: Plan | None  # None if the spec is refused, or its frozen revision cannot be read
    blockers: Sequence[Finding] = ()
    warnings: Sequence[Finding] = ()


@dataclass(frozen=True)
class Decision:
    attempt: Attempt  # its plan is to be applied unless there are blockers
    status: Status
    events: Sequence[Event]  # to be posted once the status is stored
    requeue_after: float | None  # seconds


def decide(snapshot: Snapshot, applied: Attempt | None = None) -> Decision:
    """After writing, call this again with what was `applied`, for a status that reflects the writes."""
    attempt = applied or _plan(snapshot)
    readiness = assess_readiness(snapshot, attempt.plan, attempt.blockers)
    verdict = decide_rollout(snapshot, attempt.plan, readiness)
    sizes = next_sizes(snapshot)
    status, events = build_status(snapshot, attempt.plan, readiness, verdict, sizes, attempt.warnings)
    requeue_after = _requeue_after(snapshot, attempt.plan, status) if attempt.plan else None
    return Decision(attempt, status, events, requeue_after)


def _plan(snapshot: Snapshot) -> Attempt:
    if not snapshot.accepted:
        return Attempt(None, [blockers.invalid(fault) for fault in snapshot.errors])
    try:
        plan = plan_children(snapshot)
    except UnknownFormat as error:
        return Attempt(None, [blockers.unreadable(str(error))])
    return Attempt(
        plan, [blockers.paused(plan)] if snapshot.service.spec.paused and not plan.is_empty else ()
    )


def _requeue_after(snapshot: Snapshot, plan: Plan, status: Status) -> float | None:
    """In how many seconds the decision may change with no watch event to tell of it."""
    service, rollout, record = snapshot.service, plan.rollout, status.rollout
    is_resized = any(status.pool(role).desired != pool.replicas for role, pool in rollout.pools.items())
    has_just_failed = record and record.failure and not rollout.is_rolled_back
    has_canary_moved = rollout.canary and record and record.canary != rollout.canary.record
    if status != snapshot.status and (is_resized or has_just_failed or has_canary_moved):
        return 0.0  # act on it as soon as it is stored
    is_timed = rollout.last_good and record and record.last_progress_time and not record.failure
    # No event tells that a terminating pod is lost, and so no longer keeps old API keys in force.
    keeps_keys = plan.keys.files and any(map(is_deleting, snapshot.pods))
    is_rolling = is_timed or keeps_keys or (plan.old and not service.spec.paused)
    tick = (STALLED_TICK if plan.stall else ROLLOUT_TICK) if is_rolling else None
    if any(each.stage == Stage.WAITING for each in plan.last_replicas):
        tick = ROLLOUT_TICK
    waits = (plan.changes_in, next_change(snapshot), time_to_deadline(snapshot, record), tick)
    return min((wait for wait in waits if wait is not None), default=None)
