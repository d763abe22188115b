"""The routes that several engines share, and those that a user adds with `expose.extraRoutes`."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Final

from tandem.engines import wire
from tandem.engines.route import Route
from tandem.engines.wire import Patterns

MODELS: Final = Route("models", b"GET", computes=False, prompted=False)
ONE_MODEL: Final = (re.compile(rb"/v1/models/.+"), MODELS)
RESPONSES: Final = Route("responses")
EMBEDDINGS: Final = Route("embeddings", prompted=False)
RERANK: Final = Route("rerank", prompted=False)
SCORE: Final = Route("score", prompted=False)
CLASSIFY: Final = Route("classify", prompted=False)
TRANSCRIPTIONS: Final = Route("transcriptions", prompted=False, takes_form=True)
TRANSLATIONS: Final = Route("translations", prompted=False, takes_form=True)

OPENAI_ROUTES: Final[Mapping[bytes, Route]] = {
    b"/v1/completions": Route("completions", last_event=b"[DONE]", has_stream_options=True),
    b"/v1/chat/completions": Route("chat", last_event=b"[DONE]", has_stream_options=True),
    b"/v1/responses": RESPONSES,
    b"/v1/messages": Route("messages", last_event=b"message_stop", error_event=b"error", has_hints=True),
    b"/v1/embeddings": EMBEDDINGS,
    b"/v1/models": MODELS,
    b"/v1/messages/count_tokens": Route("count_tokens", computes=False, prompted=False),
    b"/tokenize": Route("tokenize", computes=False, prompted=False),
    b"/detokenize": Route("detokenize", computes=False, prompted=False),
}

RESPONSE_ID: Final = rb"[A-Za-z0-9_-]{1,256}"
RETRIEVE_RESPONSE: Final = Route(
    "retrieve_response", b"GET", computes=False, prompted=False, keeps_query=True
)
CANCEL_RESPONSE: Final = Route("cancel_response", computes=False, prompted=False, drops_body=True)
STORED_RESPONSE_ROUTES: Final[Patterns] = (
    (re.compile(rb"/v1/responses/%b" % RESPONSE_ID), RETRIEVE_RESPONSE),
    (re.compile(rb"/v1/responses/%b/cancel" % RESPONSE_ID), CANCEL_RESPONSE),
)

# Nobody knows what these do, so a POST takes a slot, and no answer shows that the engine works.
_EXTRA: Final = {
    "GET": Route("extra", b"GET", computes=False, prompted=False, keeps_query=True),
    "POST": Route(
        "extra", prompted=False, shows_work=False, streams=False, takes_form=True, keeps_query=True
    ),
}
# No escape, empty segment or dot segment, so an engine cannot read the path as another.
_EXTRA_ROUTE: Final = re.compile(r"(GET|POST) ((?:/[A-Za-z0-9_-][A-Za-z0-9_.-]*)+)")
_LONGEST_EXTRA_ROUTE: Final = 256


@cache
def _admin_routes() -> list[re.Pattern[str]]:
    """Those of every engine, since one engine can be the back end of another."""
    words = (word for each in wire.load_all() for word in each.admin_routes.split())
    return [re.compile(word if word.startswith("POST") else f"(GET|POST){word}", re.I) for word in words]


def extra_route_fault(text: str) -> str | None:
    """Why an entry of `expose.extraRoutes` is refused."""
    found = _EXTRA_ROUTE.fullmatch(text) if len(text) <= _LONGEST_EXTRA_ROUTE else None
    if not found:
        return "is not GET or POST, a space, and a path of letters, digits and -_./ with no slash at its end"
    if any(pattern.fullmatch(found[1] + found[2]) for pattern in _admin_routes()):
        return "is an admin route of an engine, which clients must not reach"
    return None


def extra_routes(entries: Iterable[str]) -> dict[tuple[bytes, bytes], Route]:
    """By method and path. The settings can be edited by hand, so they are checked here too."""
    allowed = (entry.split(" ") for entry in entries if not extra_route_fault(entry))
    return {(method.encode(), path.encode()): _EXTRA[method] for method, path in allowed}
