"""API keys: who is let in, and which key goes to the next hop.

A pod mounts the Secret of its own revision. While a change of `expose.apiKeySecret` rolls out, pods with
different Secrets must call each other. So the operator mounts the other Secrets too, and the settings say
which revision uses which.
"""

import codecs
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from tandem.proxy.digests import blake2s
from tandem.proxy.live import LiveFile
from tandem.proxy.relay.headers import Headers
from tandem.state import DEFAULT_TENANT, KeyCount, Tenant

log = logging.getLogger(__name__)

_LINE: Final = re.compile(rb"(?:([\w.-]{1,63}):[ \t]+)?([\x21-\x7e]+)")
_SHORT_KEY: Final = 16
_MAX_NAMED: Final = 8


class Keys:
    """A key file: on each line a key, a name and a key, or a comment. With no key, nobody gets in."""

    def __init__(self, text: bytes) -> None:
        # By digest, so that the time of a look-up says nothing about any key.
        self._tenants: dict[bytes, str] = {}
        keys: list[bytes] = []
        ignored: list[int] = []
        for number, written in enumerate(text.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
            line = written.strip()
            if line and not line.startswith(b"#"):
                key = self._add(line)
                keys += [key] if key else []
                ignored += [] if key else [number]
        self.names = frozenset(self._tenants.values())
        short = sum([len(each) < _SHORT_KEY for each in keys])
        self.count = KeyCount(len(keys), short, len(ignored), tuple(ignored[:_MAX_NAMED]), len(self.names))
        # Skipping a line, unlike refusing the file, cannot keep a revoked key alive.
        if ignored:
            log.warning(
                "%d lines of the API keys are ignored, the first being line %d: write `KEY` or `NAME: KEY`, "
                "and give a key to one name only",
                len(ignored),
                ignored[0],
            )
        if not keys:
            log.warning("there is no API key, so every request is refused")
        self.secret = min(self._tenants, default=b"")  # the same for all who have this file
        self.first = keys[0] if keys else b""

    def _add(self, line: bytes) -> bytes:
        """Returns the key, if the line has one that is no other tenant's."""
        found = _LINE.fullmatch(line)
        # In `search: #none`, a comment stands where the key should.
        if not found or found[2].startswith(b"#"):
            return b""
        name, key = found[1].decode() if found[1] else DEFAULT_TENANT, bytes(found[2])
        return key if self._tenants.setdefault(blake2s(key).digest(), name) == name else b""

    def tenant_of(self, headers: Headers) -> str:
        """Empty if the request has no valid key."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if (scheme == b"Bearer" or scheme.lower() == b"bearer") and (tenant := self._owner(token)):
            return tenant
        return self._owner(headers[b"x-api-key"]) if b"x-api-key" in headers else ""

    def _owner(self, offered: bytes) -> str:
        return self._tenants.get(blake2s(offered.strip()).digest(), "")


class Keyring:
    """A process's own key file, and those of the other revisions that run."""

    def __init__(self, own: Path | None, folder: Path | None, *, is_entry_point: bool) -> None:
        self._own = LiveFile(own, Keys) if own else None
        self._folder, self._is_entry_point = folder, is_entry_point
        self._file_names: Mapping[str, str] = {}  # by revision
        self._others: dict[str, LiveFile[Keys]] = {}  # by file name
        self._is_open = own is None
        # What seals the summaries of prompts. Routers see a new file at different times, so the last is kept.
        self.secret = self.last_secret = self._own.value.secret if self._own else b""

    @property
    def has_tenants(self) -> bool:
        """More than one."""
        return self._own is not None and len(self._own.value.names) > 1

    def count(self, stated: Sequence[Tenant]) -> KeyCount | None:
        if self._own is None:
            return None
        keyless = [each.name for each in stated if each.name not in self._own.value.names]
        return replace(self._own.value.count, keyless=tuple(keyless[:_MAX_NAMED]))

    def reload(self, file_names: Mapping[str, str]) -> None:
        """Reads the files again. `file_names` is `Settings.key_files`."""
        self._file_names, names = file_names, set(file_names.values())
        # A revision with no key has none to send to sidecars. Routers ask clients for one all the same.
        self._is_open = self._own is None or ("" in names and not self._is_entry_point)
        self._others = {name: file for name, file in self._others.items() if name in names}
        for file in (self._own, *self._others.values()):
            if file:
                file.reload()
        if self._own and self._own.value.secret != self.secret:
            self.secret, self.last_secret = self._own.value.secret, self.secret
        for name in names - self._others.keys():
            if self._folder and name and Path(name).name == name:
                with suppress(OSError):  # it is our own file, or its Secret has been deleted
                    self._others[name] = LiveFile(self._folder / name, Keys)

    def tenant_of(self, headers: Headers) -> str:
        """Empty if the request is not to be let in."""
        tenant = self._own.value.tenant_of(headers) if self._own else ""
        for file in self._others.values():
            tenant = tenant or file.value.tenant_of(headers)
        return tenant or (DEFAULT_TENANT if self._is_open else "")

    def own_credentials(self) -> Headers:
        """For a request that this process makes up itself."""
        key = self._own.value.first if self._own else b""
        return {b"authorization": b"Bearer " + key} if key else {}

    def credentials_for(self, revision: str, headers: Headers) -> bytes:
        """The header lines that get a request with these headers into a member of that revision."""
        bearer, api_key = headers.get(b"authorization"), headers.get(b"x-api-key")
        # Sidecars of every release take a key from either header, so the client's own can travel along.
        if self._file_names and (key := self._key_of(revision)):
            bearer, api_key = bearer or (api_key and b"Bearer " + api_key), key
        lines = b"authorization: %b\r\n" % bearer if bearer else b""
        return b"%bx-api-key: %b\r\n" % (lines, api_key) if api_key else lines

    def _key_of(self, revision: str) -> bytes:
        name = self._file_names.get(revision)
        file = self._others.get(name, self._own) if name else None
        return file.value.first if file else b""
