"""The API server, spoken to in plain dicts: the typed client costs twice the time and memory."""

import contextlib
import os
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any, Final, Self
from urllib.parse import urlencode

import aiohttp
import msgspec
import yaml
from kubernetes.aio.client import ApiClient, Configuration
from kubernetes.aio.config import ConfigException, load_incluster_config, load_kube_config

from tandem import __version__
from tandem.plan.objects import Object

REQUEST_TIMEOUT: Final = 30.0
PAGE_SIZE: Final = 500
_POD_NAMESPACE_FILE: Final = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ClusterError(Exception):
    """A call that failed. `status` is the HTTP status, or 0 where there was no answer."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Cluster:
    def __init__(self, configuration: Any, namespace: str, kubeconfig_loader: Any = None) -> None:
        self.configuration = configuration
        self.namespace = namespace  # the one that kubectl would use
        self._loader = kubeconfig_loader
        self._client: Any = ApiClient(configuration)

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

    async def authorization(self, *, renew: bool = False) -> str | None:
        """The Authorization header. A service account's token is re-read each minute in any case."""
        if renew and self._loader:
            await self._loader.load_and_set(self.configuration)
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
    ) -> Object:
        limits = aiohttp.ClientTimeout(total=timeout)
        async with self._request(method, path, query or {}, body, content_type, limits) as response:
            return msgspec.json.decode(await response.read(), type=dict[str, Any])

    async def pages(self, path: str, query: Mapping[str, str]) -> AsyncIterator[Object]:
        following = {"limit": str(PAGE_SIZE)}
        while True:
            page = await self.call("GET", path, query={**query, **following})
            yield page
            if not page["metadata"].get("continue"):
                return
            following["continue"] = page["metadata"]["continue"]

    async def watch(self, path: str, query: Mapping[str, str], seconds: int) -> AsyncIterator[Object]:
        """Yield watch events for `seconds`. A connection that outlives them has frozen, and is an error."""
        query = {**query, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        limits = aiohttp.ClientTimeout(total=seconds + 15, sock_connect=10)
        async with self._request("GET", path, query, None, "application/json", limits) as response:
            async for line in response.content:
                event = msgspec.json.decode(line, type=dict[str, Any])
                if event["type"] == "ERROR":
                    raise ClusterError(event["object"].get("message", ""), event["object"].get("code", 0))
                yield event

    @contextlib.asynccontextmanager
    async def websocket(self, path: str, protocol: str) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        async with aiohttp.ClientSession(trust_env=True) as session:
            with self._as_cluster_error():
                socket = await session.ws_connect(
                    self.configuration.host + path,
                    protocols=[protocol],
                    headers=await self._headers() | {"Accept": "*/*"},
                    ssl=self._client.rest_client.ssl_context,
                    server_hostname=self.configuration.tls_server_name,
                    proxy=self.configuration.proxy,
                )
            async with socket:
                yield socket

    @contextlib.asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Any,
        content_type: str,
        limits: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.configuration.host + path + (f"?{urlencode(query)}" if query else "")
        with self._as_cluster_error():
            for renew in (False, True):
                headers = {**await self._headers(renew=renew), "Content-Type": content_type}
                answer = await self._client.call_api(method, url, headers, body, _request_timeout=limits)
                async with answer.response as response:
                    if response.status == 401 and not renew:
                        continue
                    if response.status >= 400:
                        raise ClusterError(_refusal(await response.read()), response.status)
                    yield response
                    return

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
        except (aiohttp.ClientError, OSError, ssl.SSLError, msgspec.DecodeError) as error:
            cause = str(error) or "timed out"
            raise ClusterError(f"no answer from the API server {self.configuration.host}: {cause}") from error


def _current_context(files: list[Path]) -> str | None:
    """The first file's wins, as with kubectl. The loader would take the last, and so another cluster."""
    return next(
        filter(None, (yaml.safe_load(file.read_text()).get("current-context") for file in files)), None
    )


def _refusal(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return body.decode(errors="replace").strip()[:500]
