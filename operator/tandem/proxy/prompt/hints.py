"""What clients of the Messages API put into a prompt that the model never sees.

Both change from one turn to the next, so hashed with the rest they would hide that it is one conversation.
"""

import re
from typing import Final

_MAX_HINTS: Final = 16  # of each kind; the API allows four cache marks
_LOOK_BACK: Final = 32

# Claude Code begins its system prompt with a line that holds a hash of the request.
_BILLING: Final = b'"x-anthropic-billing-header'
_REST_OF_LINE: Final = re.compile(rb'[^"\\]{0,1024}')
# It marks the end of what should be cached, and so moves on with each turn.
_CACHE_MARK: Final = b'"cache_control"'
_MARK_VALUE: Final = re.compile(rb'\s*:\s*\{\s*(?:"\w{1,32}"\s*:\s*"\w{1,32}"\s*,?\s*){1,4}\}(\s*,\s*)?')
_COMMA_BEFORE: Final = re.compile(rb",\s*\Z")


def without_hints(body: bytearray) -> bytearray:
    """The JSON as it would be with none. Only for hashing: the engine gets the body as it came."""
    cuts = []
    for at in _find_all(body, _BILLING):
        if rest := _REST_OF_LINE.match(body, at + len(_BILLING)):
            cuts.append((rest.start(), rest.end()))
    for at in _find_all(body, _CACHE_MARK):
        if value := _MARK_VALUE.match(body, at + len(_CACHE_MARK)):
            comma = None if value[1] else _COMMA_BEFORE.search(body, max(at - _LOOK_BACK, 0), at)
            cuts.append((comma.start() if comma else at, value.end()))
    if not cuts:
        return body
    kept, view, start = bytearray(), memoryview(body), 0
    for begin, end in [*sorted(cuts), (len(body), 0)]:
        kept += view[start:begin]
        start = end
    return kept


def _find_all(body: bytearray, text: bytes) -> list[int]:
    found: list[int] = []
    at = body.find(text)
    while at >= 0 and len(found) < _MAX_HINTS:
        found.append(at)
        at = body.find(text, at + 1)
    return found
