"""Reads a model's config and the sizes of its files, from a hub or a folder. Never its tensors."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Protocol
from urllib.parse import quote

import httpx

from tandem.fit import checkpoint

DEFAULT_HUB: Final = "https://huggingface.co"
TIMEOUT_SECONDS: Final = 15
_MAX_JSON: Final = 64 << 20  # the index of a large mixture of experts takes tens of megabytes
_MAX_PAGES: Final = 20
_INDEXES: Final = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
# Where ModelOpt, GPTQ and AWQ describe a checkpoint whose config.json does not say that it is quantized.
_QUANTIZERS: Final = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_COPY: Final = "pass --model-dir with a local copy"


class Unavailable(Exception):
    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.reason, self.fix = reason, fix


class ModelFiles(Protocol):
    def files(self, folder: str = "") -> dict[str, int]:
        """Sizes by path, of one folder."""

    def head(self, name: str, limit: int) -> bytes | None:
        """At most `limit` bytes of a file, or None if there is no such file."""


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    file_bytes: int | None


def read_folder_model(repository: ModelFiles) -> Checkpoint:
    config = _json(repository, "config.json")
    if config is None and (params := _json(repository, "params.json")):
        config = checkpoint.from_mistral_params(params)
    if config is None:
        raise Unavailable(
            f"found no config.json in {repository}", "check the model's name, path and revision"
        )
    files = repository.files()
    if not config.get("quantization_config") and (name := next(filter(files.get, _QUANTIZERS), None)):
        config["quantization_config"] = _json(repository, name)
    sets = checkpoint.weight_sets(files)
    if len(sets) == 1 and not any("-of-" in name for name in sets[0]):
        return Checkpoint(config, sum(sets[0].values()))
    # The index says which of several checkpoints is loaded, and knows the size where shards are missing.
    index = next(filter(None, (_json(repository, name) for name in _INDEXES)), {})
    mapping, metadata = index.get("weight_map"), index.get("metadata")
    shards = set(map(str, mapping.values())) if isinstance(mapping, dict) else set()
    if shards and shards <= files.keys():
        return Checkpoint(config, sum(files[name] for name in shards))
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    if isinstance(total, int | float) and 0 < total < 2**60:
        return Checkpoint(config, int(total))
    return Checkpoint(config, max((sum(each.values()) for each in sets), default=None))


def read_gguf_model(repository: ModelFiles, file: str | None) -> Checkpoint:
    parts = checkpoint.gguf_set(repository.files((file or "").rpartition("/")[0]), file)
    head = repository.head(min(parts), checkpoint.HEAD_BYTES) if parts else None
    if head is None:
        raise Unavailable(f"found no {file or 'GGUF file'} in {repository}", "check model.uri and model.file")
    return Checkpoint(checkpoint.gguf_metadata(head), sum(parts.values()))


def _json(repository: ModelFiles, name: str) -> dict[str, Any] | None:
    data = repository.head(name, _MAX_JSON)
    if data is None:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(data), dict):
            return value
    raise Unavailable(f"{name} in {repository} is not a JSON object", "check that this is a model")


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def files(self, folder: str = "") -> dict[str, int]:
        with self._reading():
            paths = [path for path in (self.path / folder).iterdir() if path.is_file()]
            return {path.relative_to(self.path).as_posix(): _size(path) for path in paths}

    def head(self, name: str, limit: int) -> bytes | None:
        with self._reading():
            if not (self.path / name).is_file():
                return None
            with (self.path / name).open("rb") as stream:
                return stream.read(limit)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(f"cannot read {self}: {error.strerror}", _COPY) from error


def _size(path: Path) -> int:
    """A clone made without Git LFS holds a pointer that states the file's size."""
    size = path.stat().st_size
    pointer = size < 200 and re.match(
        rb"(?s)version https://git-lfs.*\nsize ([0-9]{1,18})", path.read_bytes()
    )
    return int(pointer[1]) if pointer else size


@dataclass(frozen=True)
class Hub:
    """The user's token goes only to the hub that the shell names, never to a manifest's mirror."""

    repository: str
    revision: str
    mirror: str | None = None

    @property
    def _endpoint(self) -> str:
        return (os.environ.get("HF_ENDPOINT") or self.mirror or DEFAULT_HUB).rstrip("/")

    @property
    def _host(self) -> str:
        """For messages, so without a password."""
        return re.sub("//[^/]*@", "//", self._endpoint)

    def __str__(self) -> str:
        return f"{self.repository} at revision {self.revision}"

    def files(self, folder: str = "") -> dict[str, int]:
        revision = quote(self.revision, safe="")
        sizes: dict[str, int] = {}
        url: str | None = (
            f"{self._endpoint}/api/models/{self.repository}/tree/{revision}/{quote(folder)}".rstrip("/")
        )
        for _ in range(_MAX_PAGES):
            if not url or not (answer := self._get(url, _MAX_JSON)):
                break
            body, url = answer
            try:
                sizes |= {
                    str(each["path"]): int(each["size"])
                    for each in json.loads(body)
                    if each["type"] == "file"
                }
            except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
                raise Unavailable(f"{self._host} sent no list of files", "check HF_ENDPOINT") from error
        return sizes

    def head(self, name: str, limit: int) -> bytes | None:
        url = f"{self._endpoint}/{self.repository}/resolve/{quote(self.revision, safe='')}/{quote(name)}"
        answer = self._get(url, limit, {"Range": f"bytes=0-{limit - 1}"} if limit < _MAX_JSON else None)
        return answer[0] if answer else None

    def _get(
        self, url: str, limit: int, more: dict[str, str] | None = None
    ) -> tuple[bytes, str | None] | None:
        """The body and the next page's address."""
        headers, body = dict(more or {}), bytearray()
        try:
            # On a redirect to another origin, httpx drops the header by itself.
            if (token := _token()) and _origin(url) == _origin(os.environ.get("HF_ENDPOINT") or DEFAULT_HUB):
                headers["Authorization"] = f"Bearer {token}"
            with httpx.stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
            ) as answer:
                if answer.status_code == httpx.codes.NOT_FOUND:
                    return None
                self._refuse(answer.status_code)
                for chunk in answer.iter_bytes():
                    body += chunk
                    if len(body) >= limit:
                        break
                following = answer.links.get("next", {}).get("url")
                return bytes(body[:limit]), following and str(answer.url.join(following))
        except (
            httpx.HTTPError,
            httpx.InvalidURL,
            OSError,
            ValueError,
            ImportError,  # a SOCKS proxy is set, and httpx lacks the package for it
        ) as error:
            reason = f"cannot reach the hub at {self._host} ({str(error) or type(error).__name__})"
            raise Unavailable(reason, f"check the network and HF_ENDPOINT, or {_COPY}") from error

    def _refuse(self, status: int) -> None:
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            reason = f"{self._host} answered {status}: {self.repository} is gated, private or misspelt"
            raise Unavailable(reason, f"set HF_TOKEN to a token that may read it, or {_COPY}")
        if not httpx.codes.is_success(status):
            raise Unavailable(f"the hub at {self._host} answered {status}", f"try again, or {_COPY}")


def _origin(url: str) -> tuple[str, bytes]:
    parsed = httpx.URL(url)
    return parsed.scheme, parsed.netloc


def _token() -> str:
    """From where Hugging Face's own tools keep it."""
    token = os.environ.get("HF_TOKEN", "")
    if not token:
        home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            token = Path(os.environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser().read_text()
    if not re.fullmatch("[!-~]*", token := token.strip()):
        raise Unavailable("the Hugging Face token holds spaces or other such characters", "check HF_TOKEN")
    return token
