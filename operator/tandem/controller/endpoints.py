"""The reconcile of InferenceEndpoints. The operator also runs without their CRD."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from tandem.api import names
from tandem.api.endpoint import Endpoint, EndpointStatus
from tandem.api.status import Status
from tandem.controller import logs
from tandem.controller.cache import ClusterCache
from tandem.controller.writer import Writer, path_of
from tandem.kube import ownership
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.informer import Store, Watch
from tandem.kube.kinds import INFERENCE_ENDPOINT
from tandem.kube.objects import Key, Object, identity, is_deleting, key_of, name_of, owns
from tandem.kube.workqueue import WorkQueue
from tandem.plan.endpoint.status import endpoint_status
from tandem.plan.endpoint.table import Offer, Table, offer_of, table_for
from tandem.plan.observe.finding import Finding
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.children import Write
from tandem.plan.status import blockers
from tandem.render.endpoint import endpoint_children
from tandem.render.image import TandemImage
from tandem.render.monitor import Monitoring, pod_monitor
from tandem.validate.endpoint import check_endpoint

_RETRY_AFTER: Final = 10.0  # for what no watch tells of


class Endpoints:
    def __init__(
        self,
        cluster: Cluster,
        caches: Mapping[str | None, ClusterCache],
        image: TandemImage,
        monitoring: Monitoring,
    ) -> None:
        """`caches` are by namespace, and None stands for all."""
        self._cluster, self._caches = cluster, caches
        self._image, self._monitoring = image, monitoring
        self.queue = WorkQueue(self._reconcile, expected=(ClusterError,))
        self._stores = {scope: Store(key_of, self.queue.add) for scope in caches}
        self.watches = [
            Watch(cluster, INFERENCE_ENDPOINT, scope, {}, each) for scope, each in self._stores.items()
        ]
        self._namespaces: dict[Key, Sequence[str]] = {}  # that each endpoint looks in
        self._offers: dict[Key, Offer | None] = {}  # by service

    def child_changed(self, key: Key) -> None:
        if key in self._namespaces:
            self.queue.add(key)

    def service_changed(self, key: Key) -> None:
        """Most changes of a service are of no concern to an endpoint."""
        concerned = [each for each, namespaces in self._namespaces.items() if key.namespace in namespaces]
        before = self._offers.pop(key, None)
        if concerned and before != self._offer(key):
            for each in concerned:
                self.queue.add(each)

    def _scope(self, namespace: str) -> str | None:
        return None if None in self._caches else namespace

    def _offer(self, key: Key) -> Offer | None:
        cache = self._caches[self._scope(key.namespace)]
        if key not in self._offers and (service := cache.services.get(key)):
            own = (each for each in cache.stores["ConfigMap"].of(key) if owns(service, each))
            settings = next((each for each in own if name_of(each) == names.settings(key.name)), None)
            self._offers[key] = offer_of(service, settings)
        return self._offers.get(key)

    def _offers_in(self, namespaces: Sequence[str]) -> Iterator[Offer]:
        for cache in self._caches.values():
            yield from filter(
                None, (self._offer(key) for key in cache.services if key.namespace in namespaces)
            )

    async def _reconcile(self, key: Key) -> float | None:
        logs.subject.set(key)
        scope = self._scope(key.namespace)
        cache, store = self._caches[scope], self._stores[scope]
        resource = next(iter(store.of(key)), None)
        if resource is None or is_deleting(resource):
            self._namespaces.pop(key, None)
            return None
        endpoint, faults = check_endpoint(resource)
        self._namespaces[key] = namespaces = endpoint.namespaces if endpoint else []
        # With half of the services listed, the table would lose the others for a moment.
        needed = (self._caches.get(self._scope(each)) for each in (key.namespace, *namespaces))
        if not all(each.is_complete for each in needed if each):
            return 0.5
        table = table_for(endpoint, self._offers_in(namespaces)) if endpoint else None
        writer, found = (
            Writer(self._cluster, cache),
            [blockers.invalid(each) for each in faults if each.severity == "error"],
        )
        if endpoint and table:
            found = await self._apply(resource, endpoint, table, cache, writer)
        pods = cache.endpoint_pods(key)
        snapshot = Snapshot(
            resource,
            Status(),
            None,
            (),
            [each for each in faults if each.severity != "error"],
            self._image,
            time.time(),
            cache.children(resource),
            cache.workloads(resource),
            pods,
            cache.events(pods),
        )
        before, unwatched = (
            EndpointStatus.of(resource),
            [each for each in namespaces if self._scope(each) not in self._caches],
        )
        status = endpoint_status(snapshot, before, endpoint, None if found else table, found, unwatched)
        if status != before:
            try:
                store.wrote(await writer.patch_status(INFERENCE_ENDPOINT, resource, status.to_json()))
            except ClusterError as error:
                if error.status not in (404, 409):  # a watch event follows
                    raise
        return _RETRY_AFTER if any(map(blockers.may_clear_unseen, found)) else None

    async def _apply(
        self, resource: Object, endpoint: Endpoint, table: Table, cache: ClusterCache, writer: Writer
    ) -> list[Finding]:
        """Returns what stood in the way."""
        front = endpoint.front
        children = endpoint_children(endpoint, self._image, table.services, table.extra_routes)
        if self._monitoring.enabled and cache.serves("PodMonitor"):
            children.append(pod_monitor(front, self._monitoring))
        wanted = [ownership.with_owner_and_hash(child, front) for child in children]
        live = {identity(child): child for child in cache.children(resource)}
        writes = [Write(child, live.pop(identity(child), None)) for child in wanted]
        writes = [
            each for each in writes if each.live is None or ownership.needs_apply(each.wanted, each.live)
        ]
        for api, missing in blockers.integrations(front) if writes else ():
            if await self._cluster.get(f"/apis/{api}") is None:
                return [missing]
        for write in (each for each in writes if each.live is None):
            if (holder := await self._cluster.get(path_of(write.wanted))) and not owns(resource, holder):
                return [blockers.name_taken(resource, holder)]
        # Half of a change must not reach what runs.
        for step in (writer.dry_run, writer.apply):
            for write in writes:
                try:
                    await step(write)
                except ClusterError as error:
                    if refusal := blockers.refused(write.wanted, error.status, str(error)):
                        return [refusal]
                    raise
        await writer.refresh_settings(writes, cache.endpoint_pods(key_of(resource)))
        for child in live.values():
            await writer.delete(child)
        return []
