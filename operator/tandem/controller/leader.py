"""A leader session: the caches, work queue and reconcilers of the replica that leads.

Each session starts empty, so a new leader acts only on what it has listed since the previous one stopped.
"""

import asyncio
import logging
from collections.abc import Sequence
from typing import Final

from tandem.controller import logs
from tandem.controller.cache import ClusterCache
from tandem.controller.endpoints import Endpoints
from tandem.controller.kopf_adapter import watch_services
from tandem.controller.metrics import Metrics, OperatorState
from tandem.controller.nodes import NodeCache
from tandem.controller.reconcile import Reconciler
from tandem.controller.router_poller import RouterPoller
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.objects import Key, Object, key_of
from tandem.kube.workqueue import WorkQueue
from tandem.render.image import TandemImage
from tandem.render.monitor import Monitoring

log = logging.getLogger(__name__)

WORKERS: Final = 8
ENDPOINT_WORKERS: Final = 2


class LeaderSession:
    def __init__(
        self,
        cluster: Cluster,
        image: TandemImage,
        monitoring: Monitoring,
        namespaces: Sequence[str],
        metrics: Metrics,
        watch_nodes: bool,
    ) -> None:
        self._cluster = cluster
        self._image = image
        self._monitoring = monitoring
        self._namespaces = namespaces
        self._metrics = metrics
        self._queue = WorkQueue(self._reconcile, expected=(ClusterError,), waited=metrics.waited.observe)
        self._poller = RouterPoller(self._queue.add, polls=metrics.polls)
        # By namespace; None stands for all.
        scopes: Sequence[str | None] = namespaces or [None]
        self._caches = {scope: ClusterCache(cluster, scope, self._on_change) for scope in scopes}
        self._endpoints = Endpoints(cluster, self._caches, image, monitoring)
        self._nodes = NodeCache(cluster, self._queue.add) if watch_nodes else None
        self._node_watches = [self._nodes.watch] if self._nodes else []
        self._watches = [*self._node_watches, *(w for cache in self._caches.values() for w in cache.watches)]
        self._reconcilers: dict[str | None, Reconciler] = {}

    async def run(self, stop: asyncio.Event) -> None:
        """Runs until it is cancelled or one of its tasks fails. SIGINT and SIGTERM set `stop`."""
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._queue.run(WORKERS))]
                tasks += [group.create_task(watch.run()) for watch in self._watches]
                # Nothing waits for these: an installation may have neither their CRD nor the rights.
                tasks += [group.create_task(watch.run()) for watch in self._endpoints.watches]
                tasks.append(group.create_task(self._endpoints.queue.run(ENDPOINT_WORKERS)))
                for scope, cache in self._caches.items():
                    tasks.append(group.create_task(self._start_reconciling(scope, cache)))
                await watch_services(self._cluster, self._namespaces, self._on_service_event, stop)
                for task in tasks:
                    task.cancel()
        finally:
            await self._poller.close()

    def problems(self) -> list[str]:
        """Why the operator is not ready: the watches that have not listed their objects yet."""
        return [
            f"cannot list {watch.subject}: {watch.error or 'no answer yet'}"
            for watch in self._watches
            if not watch.synced.is_set()
        ]

    def state(self) -> OperatorState:
        caches = self._caches.values()
        return OperatorState(
            is_leader=True,
            queue_depth=self._queue.depth,
            failing_services=self._queue.failing + self._endpoints.queue.failing,
            failing_watches=sum(bool(watch.error) for watch in self._watches),
            services=(service for cache in caches for service in cache.services.values()),
        )

    async def _start_reconciling(self, scope: str | None, cache: ClusterCache) -> None:
        # Until the cache is full, children that exist would look deleted.
        for watch in (*cache.watches, *self._node_watches):
            await watch.synced.wait()
        if self._nodes and not self._nodes.watch.is_served:
            log.warning("no right to list nodes, so a pool's last replica gets no successor before a drain")
        self._reconcilers[scope] = Reconciler(
            self._cluster, cache, self._nodes, self._poller, self._image, self._monitoring
        )
        log.info(
            "serving %s; sidecars and routers will run %s", scope or "all namespaces", self._image.reference
        )
        for key in cache.services:
            self._queue.add(key)

    def _scope(self, key: Key) -> str | None:
        return key.namespace if self._namespaces else None

    def _on_change(self, key: Key) -> None:
        """The caches do not tell the children of a service from those of an endpoint."""
        self._queue.add(key)
        self._endpoints.child_changed(key)

    def _on_service_event(self, service: Object, is_deleted: bool) -> None:
        key = key_of(service)
        cache = self._caches[self._scope(key)]
        if is_deleted:
            cache.forget(service)
        else:
            cache.observed(service)
        self._queue.add(key)

    async def _reconcile(self, key: Key) -> float | None:
        reconciler = self._reconcilers.get(self._scope(key))
        if reconciler is None:
            return None
        logs.subject.set(key)  # each worker is a task with a context of its own
        with self._metrics.duration.time(), self._metrics.failed.count_exceptions():
            again = await reconciler.reconcile(key)
        self._metrics.succeeded.inc()
        self._endpoints.service_changed(key)
        return again
