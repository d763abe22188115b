"""A client for the API server that uses plain dicts. The typed client costs twice the time and memory."""

import asyncio
import contextlib
import math
import os
import socket
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any, Final, Self
from urllib.parse import urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
import yaml
from kubernetes.aio.client import ApiClient, Configuration
from kubernetes.aio.config import ConfigException, load_incluster_config, load_kube_config

from tandem import __version__
from tandem.kube.objects import Object

REQUEST_TIMEOUT: Final = 30.0
PAGE_SIZE: Final = 250
MAX_TRIES: Final = 4  # for a request that gets 429
MAX_RETRY_AFTER: Final = 10  # seconds
_POD_NAMESPACE_FILE: Final = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ClusterError(Exception):
    """A call that failed. `status` is the HTTP status, or 0 where there was no answer."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class _Page(msgspec.Struct):
    metadata: dict[str, Any]
    items: list[msgspec.Raw] | None = None


class Cluster:
    def __init__(self, configuration: Any, namespace: str, kubeconfig_loader: Any = None) -> None:
        self.configuration = configuration
        self.namespace = namespace  # the one that kubectl would use
        self._loader = kubeconfig_loader
        self.requests: Counter[tuple[str, int]] = Counter()  # by method and status
        # Set by leader election: no write is sent after this time on the monotonic clock.
        self.writes_until = math.inf
        # Also set by it: the kernel drops a write that it cannot deliver within this many seconds.
        self.delivery_timeout = 0.0
        self._client: Any = ApiClient(configuration)
        # No limit on connections: each watch holds one, so a few namespaces would use them all up.
        self._connector = aiohttp.TCPConnector(
            limit=0, ssl=self._client.rest_client.ssl_context, socket_factory=self._socket
        )
        self._client.rest_client.configuration.client_session_kwargs = {
            "connector": self._connector,
            # aiohttp would otherwise read the environment in a thread for each call, at a high cost.
            "trust_env": _is_behind_proxy(configuration.host),
        }

    @classmethod
    async def connect(cls, kubeconfig: str | None = None, context: str | None = None) -> Self:
        """Find credentials as kubectl does: a kubeconfig, or else the pod's service account."""
        configuration = Configuration()
        paths = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
        try:
            files = [file for path in paths.split(os.pathsep) if (file := Path(path).expanduser()).is_file()]
            if files:
                context = context or _current_context(files)
                loader = await load_kube_config(paths, context, configuration, persist_config=False)
                namespace = loader.current_context["context"].get("namespace")
                return cls(configuration, namespace or "default", loader)
            if kubeconfig or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
                raise ClusterError(f"no kubeconfig at {paths}: pass --kubeconfig or set KUBECONFIG")
            load_incluster_config(configuration)
            return cls(configuration, _POD_NAMESPACE_FILE.read_text().strip())
        except yaml.YAMLError as error:
            # Its own text quotes the file, which holds credentials.
            mark = getattr(error, "problem_mark", None)
            raise ClusterError(
                f"{paths} is not YAML" + (f" at line {mark.line + 1}" if mark else "")
            ) from None
        # The loader does not check a file's shape, so a wrong one fails in many ways.
        except (ConfigException, OSError, ValueError, TypeError, AttributeError) as error:
            raise ClusterError(f"cannot load credentials from {paths}: {error}") from error

    async def close(self) -> None:
        await self._client.close()
        await self._connector.close()

    async def authorization(self, *, renew: bool = False) -> str | None:
        """The Authorization header. A service account's token is re-read each minute in any case."""
        if renew and self._loader:
            await self._loader.load_and_set(self.configuration)
        elif renew:
            load_incluster_config(self.configuration)
        header: str | None = await self.configuration.get_api_key_with_prefix("BearerToken")
        return header.strip() if header else None

    async def get(self, path: str, **query: str) -> Object | None:
        try:
            return await self.call("GET", path, query=query)
        except ClusterError as error:
            if error.status == 404:
                return None
            raise

    async def call(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        timeout: float = REQUEST_TIMEOUT,
        fenced: bool = True,
    ) -> Object:
        limits = aiohttp.ClientTimeout(total=timeout)
        fenced = fenced and method != "GET"
        async with self._request(method, path, query or {}, body, content_type, limits, fenced) as response:
            return msgspec.json.decode(await response.read(), type=dict[str, Any])

    async def get_text(self, path: str, query: Mapping[str, str]) -> str:
        limits = aiohttp.ClientTimeout(total=REQUEST_TIMEOUT)
        async with self._request("GET", path, query, None, "application/json", limits, False) as response:
            return (await response.read()).decode(errors="replace")

    async def pages(self, path: str, query: Mapping[str, str]) -> AsyncIterator[Object]:
        """Each page's `items` is an iterator. Decoded all at once, they would take tens of MB."""
        query = {**query, "limit": str(PAGE_SIZE)}
        limits = aiohttp.ClientTimeout(total=REQUEST_TIMEOUT)
        while True:
            async with self._request("GET", path, query, None, "application/json", limits) as response:
                page = msgspec.json.decode(await response.read(), type=_Page)
            yield {"metadata": page.metadata, "items": map(msgspec.json.decode, page.items or ())}
            if not page.metadata.get("continue"):
                return
            query["continue"] = page.metadata["continue"]

    @contextlib.asynccontextmanager
    async def watch(
        self, path: str, query: Mapping[str, str], seconds: int
    ) -> AsyncIterator[AsyncIterator[Object]]:
        """Watch events for `seconds`. A connection that stays open much longer has frozen, and raises."""
        query = {**query, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        limits = aiohttp.ClientTimeout(total=seconds + 15, sock_connect=10)
        async with self._request("GET", path, query, None, "application/json", limits) as response:
            yield (_event(line) async for line in response.content)

    @contextlib.asynccontextmanager
    async def websocket(self, path: str, protocol: str) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        async with aiohttp.ClientSession(trust_env=True) as session:
            with self._as_cluster_error():
                opened = await session.ws_connect(
                    self.configuration.host + path,
                    protocols=[protocol],
                    headers=await self._headers() | {"Accept": "*/*"},
                    ssl=self._client.rest_client.ssl_context,
                    server_hostname=self.configuration.tls_server_name,
                    proxy=self.configuration.proxy,
                )
            async with opened:
                yield opened

    @contextlib.asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Any,
        content_type: str,
        limits: aiohttp.ClientTimeout,
        fenced: bool = False,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.configuration.host + path + (f"?{urlencode(query)}" if query else "")
        with self._as_cluster_error():
            status = 0
            for tries in range(1, MAX_TRIES + 1):
                renewed = status == 401
                headers = {**await self._headers(renew=renewed), "Content-Type": content_type}
                if fenced and time.monotonic() >= self.writes_until:
                    raise ClusterError("not sent, since this replica does not hold the Lease")
                async with await self._send(method, url, headers, body, limits) as response:
                    if (status := response.status) < 400:
                        yield response
                        return
                    failure = ClusterError(_error_message(await response.read()), status)
                if tries == MAX_TRIES or status not in (401, 429) or (status == 401 and renewed):
                    raise failure
                if status == 429:
                    await asyncio.sleep(_retry_after(response))

    async def _send(
        self, method: str, url: str, headers: dict[str, str], body: Any, limits: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        try:
            answer = await self._client.call_api(method, url, headers, body, _request_timeout=limits)
        except Exception:
            self.requests[method, 0] += 1
            raise
        response: aiohttp.ClientResponse = answer.response
        self.requests[method, response.status] += 1
        return response

    def _socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        made = socket.socket(*address[:3])
        if self.delivery_timeout and hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux
            made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(self.delivery_timeout * 1000))
        return made

    async def _headers(self, *, renew: bool = False) -> dict[str, str]:
        headers = {"Accept": "application/json", "User-Agent": f"tandem/{__version__}"}
        if authorization := await self.authorization(renew=renew):
            headers["Authorization"] = authorization
        return headers

    @contextlib.contextmanager
    def _as_cluster_error(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.WSServerHandshakeError as error:
            raise ClusterError(f"the API server answered {error.status}", error.status) from error
        except ConfigException as error:
            raise ClusterError(f"cannot renew the credentials: {error}") from error
        except (aiohttp.ClientError, OSError, ssl.SSLError, msgspec.DecodeError) as error:
            cause = str(error) or "timed out"
            raise ClusterError(f"no answer from the API server {self.configuration.host}: {cause}") from error


def _current_context(files: list[Path]) -> str | None:
    """From the first file that sets it, as in kubectl. The library would take the last file's."""
    return next(
        filter(None, (yaml.safe_load(file.read_text()).get("current-context") for file in files)), None
    )


def _is_behind_proxy(server: str) -> bool:
    url = urlsplit(server)
    return url.scheme in getproxies() and not proxy_bypass(url.hostname or "")


def _event(line: bytes) -> Object:
    event: Object = msgspec.json.decode(line)
    if event["type"] == "ERROR":
        raise ClusterError(event["object"].get("message", ""), event["object"].get("code", 0))
    return event


def _retry_after(response: aiohttp.ClientResponse) -> int:
    seconds = response.headers.get("Retry-After", "")
    return min(int(seconds), MAX_RETRY_AFTER) if seconds.isdecimal() else 1


def _error_message(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return body.decode(errors="replace").strip()[:500]
