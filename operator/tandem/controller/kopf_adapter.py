"""Everything that uses kopf or works around it. No other module imports it.

kopf gives us the watch of InferenceServices: it logs in, lists, watches and reconnects, and calls one
handler per event. We use nothing else. Its change handlers and timers write annotations and finalizers to
users' objects, and its indexes do not scale.

kopf expects to own the process. Here it runs only while this replica leads, and may start many times:

- `wait_for_crd`: kopf looks for the resource only once, but Helm creates the CRD and this pod together.
- `handle_signals`: kopf installs its own signal handlers at each start. They take seconds to stop, with the
  Lease still held, and do nothing once kopf has ended. So we install ours again after kopf's.
- `close_connection`: when kopf ends, it waits for every task that started after it. That includes the task
  that serves a probe's or a scrape's keep-alive connection.
- `ServiceCache`: kopf does not report a service that was deleted while its watch had expired. A second
  watch, which keeps only names, finds those.
- `_mute_exit_logs`: kopf logs tracebacks when its watch fails. We log one line, and start it again.
"""

import asyncio
import itertools
import logging
import signal
from collections.abc import Callable, Sequence
from typing import Any, Final, cast

import kopf
from aiohttp import web
from aiohttp.typedefs import Handler

from tandem.api import names
from tandem.kube.client import PAGE_SIZE, Cluster, ClusterError
from tandem.kube.informer import Store, Watch, version
from tandem.kube.kinds import INFERENCE_SERVICE
from tandem.kube.objects import Key, Object, key_of
from tandem.kube.packed import PackedObjects

log = logging.getLogger(__name__)

RETRY_SECONDS: Final = 3
CRD_WAIT_SECONDS: Final = 60


async def watch_services(
    cluster: Cluster,
    namespaces: Sequence[str],
    on_event: Callable[[Object, bool], None],
    stop: asyncio.Event,
) -> None:
    """Call `on_event(service, is_deleted)` for each event. SIGINT and SIGTERM set `stop`."""
    _mute_exit_logs()
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry, backoff=RETRY_SECONDS)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        handle_signals(stop)  # kopf has installed its own by now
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
        on_event(
            {"apiVersion": names.API_VERSION, "kind": names.KIND, **event["object"]},
            event["type"] == "DELETED",
        )

    try:
        await kopf.operator(
            registry=registry,
            settings=_settings(),
            clusterwide=not namespaces,
            namespaces=namespaces,
            standalone=True,
            # kopf would look up the user's name, and a pod's user ID may have none.
            identity=cast(Any, names.MANAGER),
        )
        stop.set()  # kopf returns only if it got a signal before our handlers were back
    # kopf gives up on an error inside a watch and on a token that is refused twice, with unrelated types.
    except Exception as error:
        raise ClusterError(f"the watch of {names.PLURAL} ended: {error!r}") from error
    finally:
        handle_signals(stop)


async def wait_for_crd(cluster: Cluster) -> None:
    for _ in range(CRD_WAIT_SECONDS):
        if await cluster.get(f"/apis/{names.API_VERSION}") is not None:
            return
        log.info("waiting for the CRD %s.%s", names.PLURAL, names.GROUP)
        await asyncio.sleep(1)
    raise ClusterError(f"the CRD {names.PLURAL}.{names.GROUP} is not installed: install the Helm chart")


def handle_signals(stop: asyncio.Event) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)


@web.middleware
async def close_connection(request: web.Request, handler: Handler) -> web.StreamResponse:
    response = await handler(request)
    response.force_close()
    return response


class ServiceCache:
    """The InferenceServices that kopf has reported, less those that the second watch shows to be deleted."""

    def __init__(self, cluster: Cluster, namespace: str | None, changed: Callable[[Key], None]) -> None:
        self.services = PackedObjects()
        self._changed = changed
        self._has_caught_up = False
        self._last_observed: dict[Key, int] = {}
        self._known_services = Store(key_of, self._forget_if_missing)
        self.watch = Watch(
            cluster,
            INFERENCE_SERVICE,
            namespace,
            {},
            self._known_services,
            trim=_name_only,
            on_listed=self._forget_missing,
        )

    def has_all(self) -> bool:
        """Whether kopf has once caught up with the second watch's list."""
        self._has_caught_up = self._has_caught_up or self._known_services.groups() <= self.services.keys()
        return self._has_caught_up

    def observed(self, service: Object) -> None:
        """For a watch event. Those come in order, so their versions go back only after an etcd restore."""
        key = key_of(service)
        if version(service) < self._last_observed.get(key, 0):
            self.services.pop(key, None)
        self.remember(service)
        if key in self.services:
            self._last_observed[key] = version(service)

    def remember(self, service: Object) -> None:
        """Keep the newer of two copies: a watch event may be older than our own last write."""
        cached = self.services.get(key_of(service))
        if (cached is None or version(service) > version(cached)) and not self._is_missing(service):
            metadata = {key: value for key, value in service["metadata"].items() if key != "managedFields"}
            self.services[key_of(service)] = service | {"metadata": metadata}

    def forget(self, service: Object) -> None:
        cached = self.services.get(key_of(service))
        if cached and cached["metadata"]["uid"] == service["metadata"]["uid"]:
            self._drop(key_of(service))

    def _drop(self, key: Key) -> None:
        del self.services[key]
        self._last_observed.pop(key, None)

    def _is_missing(self, service: Object) -> bool:
        """Whether the second watch has passed this copy's version, and does not have the service."""
        known = self._known_services
        return version(service) <= known.resource_version and not known.group_of(service["metadata"]["uid"])

    def _forget_missing(self) -> None:
        """Check every service after a list: one may have come and gone unseen by the second watch."""
        for key in list(self.services):
            self._forget_if_missing(key)

    def _forget_if_missing(self, key: Key) -> None:
        if (cached := self.services.get(key)) and self._is_missing(cached):
            self._drop(key)
            self._changed(key)


def _name_only(service: Object) -> Object:
    kept = ("namespace", "name", "uid", "resourceVersion")
    return {"metadata": {key: service["metadata"][key] for key in kept}}


def _mute_exit_logs() -> None:
    for name in ("orchestration", "running"):
        logging.getLogger(f"kopf._core.reactor.{name}").setLevel(logging.CRITICAL)


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # it would need the right to list namespaces and CRDs
    settings.posting.enabled = False
    settings.process.ultimate_exiting_timeout = None  # the process outlives kopf, which would kill it
    # Each service's task holds its last event while it waits for another: after a list, that is all of them.
    settings.queueing.idle_timeout = 0.02
    settings.watching.chunk_size = PAGE_SIZE
    settings.watching.connect_timeout = 10
    settings.networking.request_timeout = 60
    # Retry for ever, or one forbidden namespace would end the watches of the others.
    settings.networking.error_backoffs = itertools.repeat(RETRY_SECONDS)
    return settings
