"""Seals the summaries of prompts that pods publish, so that without an API key they confirm no guess.

The hashes inside depend on no key, so a rotation costs no affinity. A sealed summary is a keyed hash of the
plain one, and then the plain one XORed with a keyed hash of that first part.
"""

from binascii import hexlify
from collections.abc import Sequence
from typing import Final

from tandem.proxy.digests import blake2s

_TAG_BYTES: Final = 8
_PLAIN_BYTES: Final = 32

_number: Final = int.from_bytes


def seal(plain: bytes, secret: bytes) -> bytes:
    """For a header. With no secret it is only written in hex, as the first release did."""
    if secret:
        tag = _tag(plain, secret)
        plain = tag + _masked(plain, tag, secret)
    return hexlify(plain)


def unseal(text: str, secrets: Sequence[bytes]) -> bytes:
    """Empty if it is no summary, or was sealed with another secret."""
    try:
        sealed = bytes.fromhex(text)
    except ValueError:
        return b""
    if len(sealed) != _TAG_BYTES + _PLAIN_BYTES:
        return sealed if len(sealed) == _PLAIN_BYTES else b""
    for secret in secrets:
        plain = _masked(sealed[_TAG_BYTES:], sealed[:_TAG_BYTES], secret)
        if sealed.startswith(_tag(plain, secret)):
            return plain
    return b""


def _tag(plain: bytes, secret: bytes) -> bytes:
    return blake2s(secret + plain).digest()[:_TAG_BYTES]


def _masked(text: bytes, tag: bytes, secret: bytes) -> bytes:
    mask = blake2s(secret + tag).digest()
    return (_number(text) ^ _number(mask)).to_bytes(_PLAIN_BYTES)
