"""Files that the kubelet rewrites under a running process: the settings and the API keys."""

import hashlib
import hmac
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Final, Generic, TypeVar

import msgspec

from tandem.proxy.relay.headers import Headers
from tandem.state import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

CREDENTIALS: Final = (b"authorization", b"x-api-key")
_KEY: Final = re.compile(rb"[\x21-\x7e]+")


class LiveFile(Generic[T]):
    """A file's value. It must be good at the start; later, a bad file leaves the last value in force."""

    def __init__(self, path: Path, parse: Callable[[bytes], T]) -> None:
        self._path, self._parse = path, parse
        self._text: bytes | None = path.read_bytes()
        try:
            self.value = parse(self._text)
        except (ValueError, msgspec.MsgspecError) as error:
            raise ValueError(f"{path}: {error}") from None

    def reload(self) -> bool:
        before, self._text = self._text, None
        try:
            self._text = self._path.read_bytes()
            if self._text == before:
                return False
            self.value = self._parse(self._text)
        except (OSError, ValueError, msgspec.MsgspecError) as error:
            if self._text != before:
                log.warning("%s is ignored, and its last good content stays in force: %s", self._path, error)
            return False
        log.info("%s was read again", self._path)
        return True


def parse_settings(text: bytes) -> Settings:
    return msgspec.json.decode(text, type=Settings)


class Keys:
    """One key a line. With none, nobody gets in."""

    def __init__(self, text: bytes) -> None:
        lines = [line.strip() for line in text.removeprefix(b"\xef\xbb\xbf").splitlines()]
        keys = [line for line in lines if _KEY.fullmatch(line)]
        # Passing over a line, unlike refusing the file, cannot keep a revoked key alive.
        if unusable := sum(map(bool, lines)) - len(keys):
            log.warning(
                "%d API key lines hold a space or a character outside ASCII, and are ignored", unusable
            )
        if not keys:
            log.warning("there is no API key, so every request is refused")
        self._digests = [hashlib.blake2s(key).digest() for key in keys]
        # Members publish hashes of prompts. Seeded so, they confirm no guess to someone without a key.
        self.seed = int.from_bytes(min(self._digests, default=b"")[:8])
        self.header = b"authorization: Bearer %b\r\n" % keys[0] if keys else b""

    def admit(self, headers: Headers) -> bool:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and self._known(token):
            return True
        return b"x-api-key" in headers and self._known(headers[b"x-api-key"])

    def _known(self, offered: bytes) -> bool:
        # Digests have one length, and all are compared, so the time taken says nothing about any key.
        digest = hashlib.blake2s(offered.strip()).digest()
        found = False
        for known in self._digests:
            found |= hmac.compare_digest(digest, known)
        return found
