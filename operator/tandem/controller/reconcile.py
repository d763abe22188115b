"""One reconcile of one service: observe, decide, apply, write status once. The decisions are in `plan`."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

from tandem.api import names
from tandem.api.status import ConditionType
from tandem.controller import monitors
from tandem.controller.autoscaler import Autoscaler
from tandem.controller.cache import ClusterCache
from tandem.controller.canaries import CanaryWatcher
from tandem.controller.history import HistoryKeeper, is_history
from tandem.controller.nodes import NodeCache
from tandem.controller.router_poller import RouterPoller, combined
from tandem.controller.targets import TargetWatcher
from tandem.controller.writer import Writer, path_of
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.kinds import CHILDREN, INFERENCE_SERVICE
from tandem.kube.objects import Key, Object, is_deleting, is_ready, key_of, name_of, node_of, owns, role_of
from tandem.plan.decide import Attempt, Decision, decide
from tandem.plan.observe.adoption import uid_for_pods, with_recovered_status
from tandem.plan.observe.finding import Finding
from tandem.plan.observe.replicas import WORKLOADS
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout import shrink
from tandem.plan.rollout.children import Plan, frees_capacity, opened_budgets
from tandem.plan.status import blockers, events
from tandem.render.image import TandemImage
from tandem.render.monitor import Monitoring

log = logging.getLogger(__name__)

# The scheduler may take this long to try a pod again after another has freed capacity.
SCHEDULER_LAG: Final = 15.0


class _Superseded(Exception):
    """The service has changed since this reconcile read it."""


class _NameInUse(Exception):
    """Another service's reconcile is about to create a child of the same name."""


class Reconciler:
    def __init__(
        self,
        cluster: Cluster,
        cache: ClusterCache,
        nodes: NodeCache | None,
        poller: RouterPoller,
        image: TandemImage,
        monitoring: Monitoring,
    ) -> None:
        self._cluster = cluster
        self._cache = cache
        self._nodes = nodes
        self._poller = poller
        self._image = image
        self._writer = Writer(cluster, cache)
        self._monitors = monitors.Monitors(cluster, cache, self._writer, monitoring)
        self._autoscaler = Autoscaler()
        self._targets = TargetWatcher()
        self._canaries = CanaryWatcher()
        self._history = HistoryKeeper(cluster, cache, self._writer)
        self._freeing_until: dict[Key, float] = {}
        self._draining: set[Key] = set()
        self._creating: set[str] = set()  # the paths of children

    async def reconcile(self, key: Key) -> float | None:
        """Returns in how many seconds to run again if nothing else changes."""
        resource = self._cache.services.get(key)
        if resource is None or is_deleting(resource):
            self._forget(key)
            return None
        try:
            children = self._children(resource)
            snapshot = Snapshot.of(with_recovered_status(resource, children), self._image)
            snapshot = self._observe(snapshot, children)
            decision = decide(snapshot)
            if applied := await self._apply(snapshot, decision.attempt):
                snapshot = self._observe(snapshot, self._children(resource))
                decision = decide(snapshot, applied)
            await self._history.keep(snapshot, decision, children)
            await self._write_status(snapshot, decision)
        except _Superseded:
            return 0
        except _NameInUse:
            return 0.5
        except ClusterError as error:
            if error.status not in (404, 409):
                raise
            # The cache was behind. It has caught up by the next reconcile.
            log.debug("%s: %s", key, error)
            await self._is_current(resource)
            return 0.5
        return self._requeue_after(key, decision)

    def _forget(self, key: Key) -> None:
        self._poller.follow(key, "", {})
        self._autoscaler.forget(key)
        self._targets.forget(key)
        self._canaries.forget(key)
        self._freeing_until.pop(key, None)
        self._draining.discard(key)

    def _follow_routers(self, snapshot: Snapshot) -> None:
        ready: dict[str, str] = {}
        unready: dict[str, str] = {}
        for pod in snapshot.pods:
            if role_of(pod) == names.ROUTER and not is_deleting(pod) and (ip := pod["status"].get("podIP")):
                (ready if is_ready(pod) else unready)[name_of(pod)] = ip
        self._poller.follow(
            key_of(snapshot.resource),
            snapshot.uid_for_pods,
            ready,
            combined(*(each.follow(snapshot) for each in (self._autoscaler, self._targets, self._canaries))),
            is_settled=snapshot.status.condition(ConditionType.READY).is_true,
            unready=unready,
        )

    def _children(self, resource: Object) -> list[Object]:
        """Those that the plan covers."""
        found = self._cache.children(resource)
        return [each for each in found if each["kind"] != monitors.KIND and not is_history(each, resource)]

    def _observe(self, snapshot: Snapshot, children: list[Object]) -> Snapshot:
        key, pods = key_of(snapshot.resource), self._cache.pods(key_of(snapshot.resource))
        snapshot = replace(
            snapshot,
            now=time.time(),
            children=children,
            workloads=self._cache.workloads(snapshot.resource),
            pods=pods,
            pod_events=self._cache.events(pods),
            nodes=self._nodes.read(key, map(node_of, pods)) if self._nodes else None,
            uid_for_pods=uid_for_pods(snapshot.resource, children),
        )
        self._follow_routers(snapshot)
        return replace(
            snapshot,
            reports=self._poller.reports(key),
            capacity_freeing=self._is_capacity_freeing(key, frees_capacity(snapshot)),
            autoscaled=self._autoscaler.counts(key),
            missed_targets=self._targets.findings(key),
            canary_traffic=self._canaries.traffic(key),
        )

    async def _apply(self, snapshot: Snapshot, planned: Attempt) -> Attempt | None:
        """Returns None if there was nothing to write, and so nothing was learned."""
        plan = None if planned.blockers else planned.plan
        applied = None
        if plan and not plan.is_empty:
            with self._reserved({path_of(write.wanted) for write in plan.writes if write.live is None}):
                applied = await self._apply_plan(snapshot, plan)
        if (applied or planned).blockers:
            for write in opened_budgets(snapshot, planned.plan):
                await self._writer.apply(write)
        if snapshot.accepted and (warnings := await self._monitors.keep(snapshot)):
            return replace(applied or planned, warnings=warnings)
        return applied

    @contextlib.contextmanager
    def _reserved(self, paths: set[str]) -> Iterator[None]:
        """Two services that are made at once would otherwise both find a name free."""
        if not paths.isdisjoint(self._creating):
            raise _NameInUse
        self._creating |= paths
        try:
            yield
        finally:
            self._creating -= paths

    async def _apply_plan(self, snapshot: Snapshot, plan: Plan) -> Attempt:
        resource = snapshot.resource
        # The cache holds only labelled objects: a name may be taken by another's, or by ours less its label.
        absent = [write.wanted for write in plan.writes if write.live is None]
        found = [obj for child in absent if (obj := await self._cluster.get(path_of(child)))]
        if unlabelled := [obj for obj in found if owns(resource, obj)]:
            snapshot = replace(snapshot, children=[*snapshot.children, *unlabelled])
            replanned = decide(snapshot).attempt
            if replanned.plan is None:
                return replanned
            plan = replanned.plan

        foreign = [obj for obj in found if not owns(resource, obj)]
        leaving = [write.live for write in plan.writes if write.live and is_deleting(write.live)]
        blocking = [blockers.name_taken(resource, obj) for obj in (*foreign, *leaving)]
        for api, missing in blockers.integrations(snapshot.service):
            if await self._cluster.get(f"/apis/{api}") is None:
                blocking.append(missing)
        allowed = plan.repairs_only() if blocking else plan
        if not allowed.is_empty:
            blocking += await self._write_children(snapshot, allowed)
        return Attempt(plan, blocking)

    async def _write_children(self, snapshot: Snapshot, plan: Plan) -> Sequence[Finding]:
        """Returns the API server's refusal, if there is one. Nothing is written after it."""
        if not await self._is_current(snapshot.resource):
            raise _Superseded
        order = list(CHILDREN)
        writes = sorted(plan.writes, key=lambda write: order.index(write.wanted["kind"]))
        # The API server alone can check a podTemplate, and half of a change must not reach what runs.
        dry_run_kinds = (*WORKLOADS, "Service", "HTTPRoute") if snapshot.children else WORKLOADS
        try:
            for write in writes:
                if not write.is_repair and (child := write.wanted)["kind"] in dry_run_kinds:
                    stored = await self._writer.dry_run(write)
                    if dropped := blockers.dropped_image_volume(child, stored):
                        return [dropped]
            for child in plan.discard:
                await self._writer.delete(child)
            for write in writes:
                child = write.wanted
                for pod in shrink.pods_to_remove(snapshot, child, plan.spares):
                    await self._writer.annotate(pod, shrink.DELETION_COST, shrink.deletion_cost(snapshot.now))
                await self._writer.apply(write)
                if write.is_repair:
                    await self._writer.event(snapshot.resource, events.repaired(child), snapshot.timestamp)
        except ClusterError as error:
            if refusal := blockers.refused(child, error.status, str(error)):
                return [refusal]
            raise
        await self._writer.refresh_settings(writes, snapshot.pods)
        for child in plan.prune:
            await self._writer.delete(child)
        return []

    async def _is_current(self, resource: Object) -> bool:
        """Ask the API server: a watch can be late with a deletion, or miss it."""
        fresh = await self._cluster.get(INFERENCE_SERVICE.path(*key_of(resource)))
        if fresh is None:
            self._cache.forget(resource)
            return False
        self._cache.remember(fresh)
        return bool(fresh["metadata"]["resourceVersion"] == resource["metadata"]["resourceVersion"])

    async def _write_status(self, snapshot: Snapshot, decision: Decision) -> None:
        if decision.status != snapshot.status:
            await self._writer.status(snapshot.resource, decision.status)
            for event in decision.events:
                await self._writer.event(snapshot.resource, event, snapshot.timestamp)

    def _requeue_after(self, key: Key, decision: Decision) -> float | None:
        waits = [] if decision.requeue_after is None else [decision.requeue_after]
        if any(map(blockers.may_clear_unseen, decision.attempt.blockers)):
            waits.append(blockers.RETRY_AFTER)
        if key in self._freeing_until:
            waits.append(max(self._freeing_until[key] - time.monotonic(), 0.0))
        return min(waits, default=None)

    def _is_capacity_freeing(self, key: Key, draining: bool) -> bool:
        now = time.monotonic()
        if draining or key in self._draining:  # the lag counts from the first reconcile after a drain
            self._freeing_until[key] = now + SCHEDULER_LAG
        elif self._freeing_until.get(key, now) < now:
            del self._freeing_until[key]
        (self._draining.add if draining else self._draining.discard)(key)
        return key in self._freeing_until
