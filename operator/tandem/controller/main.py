"""The operator's entry. kopf gives the lifecycle, login, liveness and the resource's events, and no more:
its change handlers, timers and indexes write annotations and finalizers, or do not scale."""

import asyncio
import logging
from typing import Any, Final, cast

import kopf

from tandem.api import names
from tandem.controller.cluster import Cluster, ClusterError
from tandem.controller.kinds import INFERENCE_SERVICE
from tandem.controller.queue import WorkQueue
from tandem.controller.reconcile import Reconciler
from tandem.controller.routers import RouterPoller
from tandem.controller.world import World
from tandem.plan.objects import Key, key_of
from tandem.render.image import TandemImage

log = logging.getLogger(__name__)

WORKERS: Final = 8
CRD_PATIENCE: Final = 60  # seconds


async def operate(cluster: Cluster, image: TandemImage, namespace: str | None, liveness: str | None) -> None:
    """Run until a signal says to stop. Any part's failure ends the whole, and Kubernetes restarts it."""
    await _await_crd(cluster, namespace)
    queue: WorkQueue[Key] = WorkQueue(lambda key: reconciler.reconcile(key), expected=(ClusterError,))
    world = World(cluster, namespace, queue.add)
    poller = RouterPoller(queue.add)
    reconciler: Reconciler = Reconciler(cluster, world, poller, image)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(watch.run()) for watch in world.watches]
            # With half a cache, every child would look deleted. Liveness starts after this too, so an
            # operator that lacks a right does not pass for healthy.
            for watch in world.watches:
                await watch.synced.wait()
            log.info("caches are filled; sidecars and routers will run %s", image.reference)
            tasks.append(group.create_task(queue.run(WORKERS)))
            await kopf.operator(
                registry=_handlers(cluster, world, queue),
                settings=_settings(),
                clusterwide=namespace is None,
                namespaces=[namespace] if namespace else [],
                standalone=True,
                # kopf would look up the user's name, and a pod's user ID may have none.
                identity=cast(Any, names.MANAGER),
                liveness_endpoint=liveness,
            )
            for task in tasks:
                task.cancel()
    finally:
        await poller.close()


async def _await_crd(cluster: Cluster, namespace: str | None) -> None:
    """kopf looks for the resource once, and Helm makes the CRD and this pod at the same time."""
    for _ in range(CRD_PATIENCE):
        if await cluster.get(INFERENCE_SERVICE.path(namespace), limit="1") is not None:
            return
        log.info("waiting for the CRD %s.%s", names.PLURAL, names.GROUP)
        await asyncio.sleep(1)
    raise ClusterError(f"the CRD {names.PLURAL}.{names.GROUP} is not installed: install the Helm chart")


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # it would need the right to list namespaces and CRDs
    settings.posting.enabled = False
    settings.watching.chunk_size = 500
    settings.watching.connect_timeout = 10
    settings.networking.request_timeout = 60
    return settings


def _handlers(cluster: Cluster, world: World, queue: WorkQueue[Key]) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        scheme, _space, token = (await cluster.authorization(renew=True) or "").partition(" ")
        configuration = cluster.configuration
        return kopf.ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
            scheme=scheme.capitalize() or None,
            token=token or None,
            proxy_url=configuration.proxy,
        )

    @kopf.on.event(names.GROUP, names.VERSION, names.PLURAL, registry=registry)
    async def service_changed(event: kopf.RawEvent, **_: Any) -> None:
        service = {"apiVersion": names.API_VERSION, "kind": names.KIND, **event["object"]}
        if event["type"] == "DELETED":
            world.forget(service)
        else:
            world.remember(service)
        queue.add(key_of(service))

    return registry
