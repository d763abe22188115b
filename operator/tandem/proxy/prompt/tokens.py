"""How many tokens a request's prompt is, by estimate and with no tokenizer."""

import re
from typing import Final

from msgspec import Raw

from tandem.engines.fields import start_of

BYTES_PER_TOKEN: Final = 4

# An engine scales a picture down to a few thousand tokens at most, and makes some 25 of a second of sound.
_MEDIA_BYTES_PER_TOKEN: Final = 1000
_MIN_MEDIA_TOKENS: Final = 1000
_MAX_MEDIA_TOKENS: Final = 4096

# Looking at one spot in each stretch costs far less than a search, and misses only files smaller than that.
_STRETCH: Final = 8192
_BASE64: Final = re.compile(rb"[\w+/\\=-]{128}")
_DATA_URL: Final = re.compile(rb'data:[^",]{0,128};base64,')
_MEDIA_FIELD: Final = re.compile(rb'(?:"|_)(?:data|embeds)"\s*:\s*\[?\s*"\Z')
_LONGEST_FIELD: Final = 64


def estimate_tokens(body: bytearray, size: int) -> int:
    """`size` is how many of the body's bytes are the prompt."""
    tokens, at, searched = 0, _STRETCH, 0
    while at < len(body):
        if _BASE64.match(body, at):
            start, end = body.rfind(b'"', searched, at) + 1, body.find(b'"', at)
            if end < 0:
                break
            if _DATA_URL.match(body, start) or _MEDIA_FIELD.search(
                body, max(start - _LONGEST_FIELD, 0), start
            ):
                size -= end - start
                tokens += min(
                    max((end - start) // _MEDIA_BYTES_PER_TOKEN, _MIN_MEDIA_TOKENS), _MAX_MEDIA_TOKENS
                )
            at = searched = end
        at += _STRETCH
    return tokens + max(size, 0) // BYTES_PER_TOKEN


def answer_limit(fields: list[Raw]) -> int:
    """The first of these fields that is a count, or 0."""
    for field in fields:
        if len(field) < 10 and (text := start_of(field)).isdigit():
            return int(text)
    return 0
