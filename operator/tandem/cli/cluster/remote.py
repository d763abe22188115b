"""A service seen from outside its cluster, with nothing but a kubeconfig."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Final, TypeVar

import aiohttp
import httpx
import msgspec

from tandem.api import names
from tandem.api.status import Status
from tandem.kube.client import Cluster, ClusterError
from tandem.kube.kinds import CHILDREN, INFERENCE_SERVICE, POD
from tandem.kube.objects import Key, Object, is_ready, key_of, name_of, owns, role_of, unfinished
from tandem.plan import history
from tandem.plan.observe.routers import RouterReports
from tandem.state import ADMIN_PORT, Pair, RouterState, read_router_state

T = TypeVar("T")

STATE_TIMEOUT: Final = 5.0
MAX_ROUTERS: Final = 8
NOT_OBSERVED: Final = "the operator has not seen this spec yet; if that lasts, check that it runs"

# Each frame starts with its channel, and each channel's first frame holds only the port.
_FORWARD_PROTOCOL: Final = "v4.channel.k8s.io"
_DATA: Final = b"\x00"
_FORBIDDEN: Final = "forbidden: you need the verbs get and create on pods/portforward"


async def get_service(cluster: Cluster, key: Key) -> Object:
    service = await cluster.get(INFERENCE_SERVICE.path(*key))
    if service is None:
        raise ClusterError(await _not_found(cluster, key), 404)
    return service


async def read_service(cluster: Cluster, key: Key) -> tuple[Object, list[Object]]:
    """The InferenceService and its pods."""
    service = await get_service(cluster, key)
    selector = {"labelSelector": f"{names.MANAGED},{names.SERVICE_LABEL}={key.name}"}
    pages = cluster.pages(POD.path(key.namespace), selector)
    return service, unfinished([pod async for page in pages for pod in page["items"]])


async def annotate(cluster: Cluster, key: Key, changes: dict[str, str], manager: str) -> None:
    await cluster.call(
        "PATCH",
        INFERENCE_SERVICE.path(*key),
        {"metadata": {"annotations": changes}},
        query={"fieldManager": manager},
        content_type="application/merge-patch+json",
    )


async def read_history(cluster: Cluster, service: Object) -> list[history.Entry]:
    """An operator of the first release keeps none, so its revisions stand in."""
    key = key_of(service)
    stored = await cluster.get(CHILDREN["ConfigMap"].path(key.namespace, names.history(key.name)))
    try:
        if stored and owns(service, stored) and (entries := history.read(stored)):
            return entries
    except history.LaterFormat as error:
        raise ClusterError(f"{error}; upgrade this command") from None
    kind = CHILDREN["ControllerRevision"]
    pages = cluster.pages(kind.path(key.namespace), {"labelSelector": f"{names.SERVICE_LABEL}={key.name}"})
    revisions = [each | {"kind": kind.name} async for page in pages for each in page["items"]]
    return history.from_revisions([each for each in revisions if owns(service, each)], Status.of(service))


async def read_routers(cluster: Cluster, pods: Sequence[Object]) -> RouterReports:
    routers = [pod for pod in pods if role_of(pod) == names.ROUTER and is_ready(pod)][:MAX_ROUTERS]
    answers = await asyncio.gather(*(_read_router(cluster, pod) for pod in routers))
    states = [answer for answer in answers if isinstance(answer, RouterState)]
    return (
        RouterReports(states)
        if states
        else RouterReports(error=str(answers[0]) if answers else "no router is ready")
    )


async def run_handoff(cluster: Cluster, decode: Object, prefill: str | None, timeout: float) -> list[Pair]:
    """A sidecar takes this request only from its own loopback, which is where a port-forward arrives."""
    query = {"prefill": prefill} if prefill else {}
    read = msgspec.json.Decoder(list[Pair]).decode
    return await _forwarded(cluster, decode, "POST", "/verify", query, read, timeout)


@contextlib.asynccontextmanager
async def local_port(cluster: Cluster, pod: Object, port: int) -> AsyncIterator[int]:
    """A loopback port whose connections arrive at `port` on the pod's loopback."""
    path = f"{POD.path(*key_of(pod))}/portforward?ports={port}"
    complaints: list[str] = []
    bridges: list[asyncio.Task[None]] = []

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                async with cluster.websocket(path, _FORWARD_PROTOCOL) as socket:
                    await _bridge(socket, reader, writer, complaints)
            except ClusterError as error:
                complaints.append(_FORBIDDEN if error.status == 403 else str(error))

    server = await asyncio.start_server(
        lambda reader, writer: bridges.append(asyncio.create_task(forward(reader, writer))), "127.0.0.1", 0
    )
    try:
        yield server.sockets[0].getsockname()[1]
    except httpx.TransportError as error:
        if not complaints:
            raise
        raise ClusterError(f"{name_of(pod)}: port-forward to {port}: {complaints[0]}") from error
    finally:
        server.close()
        for bridge in bridges:
            bridge.cancel()
        await asyncio.gather(*bridges, return_exceptions=True)


async def _not_found(cluster: Cluster, key: Key) -> str:
    message = f"no InferenceService {key.name!r} in namespace {key.namespace}"
    with contextlib.suppress(ClusterError):
        listed = await cluster.get(INFERENCE_SERVICE.path(key.namespace), limit="10")
        if listed is None:
            return "Tandem is not installed in this cluster: it has no InferenceService resource"
        if listed["items"]:
            return f"{message}, which has: {', '.join(map(name_of, listed['items']))}"
    return f"{message}; choose another with -n"


async def _read_router(cluster: Cluster, pod: Object) -> RouterState | ClusterError:
    path = f"{POD.path(*key_of(pod))}:{ADMIN_PORT}/proxy/state"
    try:
        return read_router_state(msgspec.json.encode(await cluster.call("GET", path, timeout=STATE_TIMEOUT)))
    except (ClusterError, ValueError) as by_proxy:
        # Some control planes have no route to pods, and some users may forward but not proxy.
        try:
            return await _forwarded(cluster, pod, "GET", "/state", {}, read_router_state, STATE_TIMEOUT)
        except ClusterError as by_forward:
            return ClusterError(f"{by_proxy}; {by_forward}")


async def _forwarded(
    cluster: Cluster,
    pod: Object,
    method: str,
    route: str,
    query: dict[str, str],
    read: Callable[[bytes], T],
    timeout: float,
) -> T:
    try:
        async with (
            asyncio.timeout(timeout),
            local_port(cluster, pod, ADMIN_PORT) as port,
            httpx.AsyncClient(timeout=None, trust_env=False) as client,
        ):
            response = await client.request(method, f"http://127.0.0.1:{port}{route}", params=query)
        if response.status_code != 200:
            raise ValueError(f"it answered {response.status_code}: {response.text[:300]}")
        return read(response.content)
    except TimeoutError as error:
        raise ClusterError(f"{name_of(pod)}: no answer within {timeout:g} s") from error
    except (httpx.HTTPError, ValueError, msgspec.DecodeError) as error:
        raise ClusterError(f"{name_of(pod)}: port-forward to {ADMIN_PORT}: {error}") from error


async def _bridge(
    socket: aiohttp.ClientWebSocketResponse,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    complaints: list[str],
) -> None:
    async def send() -> None:
        with contextlib.suppress(OSError):
            while chunk := await reader.read(1 << 16):
                await socket.send_bytes(_DATA + chunk)

    sender = asyncio.create_task(send())
    opened: set[bytes] = set()
    try:
        async for frame in socket:
            if frame.type != aiohttp.WSMsgType.BINARY:
                continue
            channel, payload = frame.data[:1], frame.data[1:]
            if channel not in opened:
                opened.add(channel)
                payload = payload[2:]
            if channel == _DATA:
                writer.write(payload)
            elif payload:
                complaints.append(payload.decode(errors="replace"))
                return
    finally:
        sender.cancel()
        writer.close()
