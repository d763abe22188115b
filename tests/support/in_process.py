"""A router or a sidecar inside the test's own event loop, with scripted peers on loopback.

Its timer and probes do not run, so nothing happens that the test did not ask for.
"""

import asyncio
import json
from contextlib import ExitStack
from dataclasses import dataclass

import httpx
import msgspec

from tandem.proxy.endpoint.app import Endpoint
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.server import Server
from tandem.proxy.router.app import Router
from tandem.proxy.runtime import Options
from tandem.proxy.sidecar.app import Sidecar
from tandem.proxy.sidecar.options import PodOptions
from tandem.state import MemberState
from tests.support.dataplane import TIMEOUT, reserve_two_ports
from tests.support.simulator import metric

HOST = "127.0.0.1"
TOKEN = b'data: {"choices":[{"text":"a"}]}\n\n'
DONE = b"data: [DONE]\n\n"


async def until(condition):
    async with asyncio.timeout(TIMEOUT):
        while not condition():
            await asyncio.sleep(0.005)


# What a peer can do with a request.


def answer(body=None, status=200, headers=b""):
    async def act(exchange):
        exchange.respond(
            status, json.dumps(body or {}).encode(), b"content-type: application/json\r\n" + headers
        )

    return act


def refuse(status, code):
    async def act(_):
        raise HttpError(status, code, "refused")

    return act


def stream(*pieces, then=None):
    async def act(exchange):
        exchange.begin(200, b"content-type: text/event-stream\r\n", b"")
        for piece in pieces:
            exchange.write(piece)
            await asyncio.sleep(0.002)  # so that each is likely to be one read; no outcome depends on it
        await then(exchange) if then else exchange.end()

    return act


async def hang_up(exchange):
    exchange.transport.close()


async def never_answer(_):
    await asyncio.Event().wait()


@dataclass
class Received:
    path: bytes
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Peer:
    """An engine, or another pod's sidecar. It follows `script` for a request each, and then answers 200."""

    def __init__(self, port, state):
        self.port, self.state = port, state
        self.address = f"{HOST}:{port}"
        self.script, self.requests = [], []
        self.otherwise = None  # what it does when its script has run out
        self.pages = None  # by path, for GET. If it is set, any other path gets 404
        self.servers = Server(self._serve), Server(self._serve_state)

    async def _serve(self, exchange):
        target = exchange.path + (exchange.query and b"?" + exchange.query)
        if exchange.method == b"GET":
            page = {} if self.pages is None else self.pages.get(target.decode())
            return await answer(page, 404 if page is None else 200)(exchange)
        self.requests.append(Received(target, exchange.headers, bytes(exchange.body)))
        act = self.script.pop(0) if self.script else self.otherwise or answer({"from": self.state.pod})
        return await act(exchange)

    async def _serve_state(self, exchange):
        exchange.respond(200, msgspec.json.encode(self.state))


class Network:
    def __init__(self):
        self._ports, self._servers, self._tasks = ExitStack(), [], []
        self.client = httpx.AsyncClient(timeout=TIMEOUT, trust_env=False, verify=False)

    async def close(self):
        await self.client.aclose()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for server in self._servers:
            stop(server)
        self._ports.close()

    async def listen(self, port, *servers):
        for offset, server in enumerate(servers):
            await server.listen(HOST, port + offset)
            self._servers.append(server)

    async def peer(self, name, **state):
        known = {"pod": name, "boot": name, "phase": "ready"}
        peer = Peer(reserve_two_ports(HOST, self._ports), MemberState(**known | state))
        await self.listen(peer.port, *peer.servers)
        return peer

    def _options(self, peers, host=HOST, **options):
        members = tuple((host, peer.port) for peer in peers)
        return Options((HOST, reserve_two_ports(HOST, self._ports)), members, **options)

    async def _start(self, proxy, members):
        await self.listen(proxy.runtime.options.listen[1], proxy.server)
        self._tasks.append(asyncio.create_task(members.run()))
        await until(lambda: members.discovered and all(m.polled for m in members.by_address.values()))
        return proxy

    async def router(self, *peers, **options):
        router = Router(self._options(peers, **options))
        return await self._start(router, router.backend.members)

    async def endpoint(self, **options):
        endpoint = Endpoint(self._options((), **options))
        await self.listen(endpoint.runtime.options.listen[1], endpoint.server)
        return endpoint

    async def sidecar(self, engine, *peers, kind="vllm", role="decode", pod=None, **options):
        """Its engine is ready."""
        own = PodOptions(kind, role, (HOST, engine.port), **pod or {})
        sidecar = Sidecar(self._options(peers, **options), own)
        sidecar.engine.health.saw_work(0.0)
        sidecar.engine.update_phase()
        return await self._start(sidecar, sidecar.members)

    async def service(self, engine, keys=("k", "k"), kind="vllm"):
        """A router, and a sidecar for each KV key. `engine` answers for all of them."""
        sidecars, members = [], []
        for number, key in enumerate(keys):
            peer = await self.peer(f"engine-{number}")
            peer.otherwise = engine
            sidecar = await self.sidecar(peer, kind=kind, pod={"kv_key": key})
            port = sidecar.runtime.options.listen[1]
            sidecar.runtime.options = Options((HOST, port), pod=f"decode-{number}")
            await self.listen(port + 1, sidecar.admin)
            sidecars.append(sidecar)
            members.append(Peer(port, None))
        return await self.router(*members), sidecars

    async def post(self, proxy, body=None, path="/v1/completions", headers=None):
        return await self.client.post(url_of(proxy, path), json=body or {"prompt": "hello"}, headers=headers)

    async def send(self, proxy, method, path, **options):
        return await self.client.request(method, url_of(proxy, path), **options)

    async def pool(self, count, *script, **state):
        """Decode pods that share one script, since a test cannot know which is chosen first."""
        pods, shared = [await self.peer(f"decode-{n}", **state) for n in range(count)], list(script)
        for pod in pods:
            pod.script = shared
        return pods


def url_of(proxy, path=""):
    return f"http://{HOST}:{proxy.runtime.options.listen[1]}{path}"


def visits(pods):
    return sorted((len(pod.requests) for pod in pods), reverse=True)


def stop(server):
    server.listener.close()
    for connection in list(server.connections):
        connection.transport.abort()


def counted(proxy, name, **labels):
    try:
        return metric(proxy.runtime.metrics.render().decode(), name, **labels)
    except KeyError:
        return 0


def code_of(response):
    return response.status_code, response.json()["error"]["code"]
