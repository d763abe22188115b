"""The reconcile of InferenceEndpoints. The operator also runs without their CRD."""

from collections.abc import Iterator, Mapping, Sequence

from tandem.api import names
from tandem.api.endpoint import EndpointStatus
from tandem.controller import logs
from tandem.controller.cache import ClusterCache
from tandem.controller.endpoint_children import EndpointChildren
from tandem.controller.writer import Writer
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.informer import Store, Watch
from tandem.kube.kinds import INFERENCE_ENDPOINT
from tandem.kube.objects import Key, Object, is_deleting, key_of, name_of, owns
from tandem.kube.workqueue import WorkQueue
from tandem.plan.endpoint.status import endpoint_status
from tandem.plan.endpoint.table import Offer, offer_of, table_for
from tandem.plan.status import blockers
from tandem.render.image import TandemImage
from tandem.render.monitor import Monitoring
from tandem.validate.endpoint import check_endpoint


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
        resource = next(iter(self._stores[scope].of(key)), None)
        if resource is None or is_deleting(resource):
            self._namespaces.pop(key, None)
            return None
        endpoint, faults = check_endpoint(resource)
        self._namespaces[key] = namespaces = endpoint.namespaces if endpoint else []
        # With half of the services listed, the table would lose the others for a moment.
        needed = (self._caches.get(self._scope(each)) for each in (key.namespace, *namespaces))
        if not all(each.is_complete for each in needed if each):
            return 0.5
        children = EndpointChildren(
            self._cluster, self._caches[scope], resource, self._image, self._monitoring
        )
        table, found = None, [blockers.invalid(each) for each in faults if each.severity == "error"]
        if endpoint:
            table = table_for(endpoint, self._offers_in(namespaces))
            found = await children.apply(endpoint, table)
        snapshot = children.snapshot(endpoint, [each for each in faults if each.severity != "error"])
        warnings = await children.keep_monitor(snapshot)
        unwatched = [each for each in namespaces if self._scope(each) not in self._caches]
        status = endpoint_status(snapshot, None if found else table, found, unwatched, warnings)
        if status != EndpointStatus.of(resource):
            await self._write_status(resource, status, children.writer)
        return blockers.RETRY_AFTER if any(map(blockers.may_clear_unseen, found)) else None

    async def _write_status(self, resource: Object, status: EndpointStatus, writer: Writer) -> None:
        try:
            written = await writer.patch_status(INFERENCE_ENDPOINT, resource, status.to_json())
            self._stores[self._scope(key_of(resource).namespace)].wrote(written)
        except ClusterError as error:
            if error.status not in (404, 409):  # then a watch event follows
                raise
