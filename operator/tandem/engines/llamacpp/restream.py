"""Unstreamed answers, put together from streams.

llama.cpp looks for a departed client only after a second in which no slot produced anything. So while
it has other work, an abandoned unstreamed request keeps its slot to the end of its context. A stream's
next write fails at once.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from tandem.engines.wire import Fields

Json = dict[str, Any]

_GROWING = frozenset({"text", "content", "reasoning_content", "arguments", "thinking", "partial_json"})


def _merge(whole: Json, part: Json) -> None:
    for key, value in part.items():
        known = whole.get(key)
        if isinstance(value, dict) and isinstance(known, dict):
            _merge(known, value)
        elif isinstance(value, list):
            items = whole[key] = known if isinstance(known, list) else []
            for item in value:
                _merge_item(items, item)
        elif key in _GROWING and isinstance(value, str) and isinstance(known, str):
            whole[key] = known + value
        elif value is not None or key not in whole:
            whole[key] = value


def _merge_item(items: list[Any], item: Any) -> None:
    index = item.get("index") if isinstance(item, dict) else None
    known = None if index is None else next((each for each in items if each.get("index") == index), None)
    if known is None:
        items.append(item)
    else:
        _merge(known, item)


def _completion(events: list[Json]) -> Json:
    whole: Json = {}
    for event in events:
        _merge(whole, event)
    whole["choices"].sort(key=lambda choice: choice["index"])
    return whole


def _chat(events: list[Json]) -> Json:
    whole: Json = _completion(events) | {"object": "chat.completion"}
    for choice in whole["choices"]:
        message = choice["message"] = choice.pop("delta")
        message["content"] = message.get("content") or ""
        for call in message.get("tool_calls", ()):
            call.pop("index", None)
    return whole


def _response(events: list[Json]) -> Json:
    whole: Json = events[-1]["response"]
    return {"completed_at": whole["created_at"]} | whole


def _message(events: list[Json]) -> Json:
    whole: Json = events[0]["message"]
    blocks: dict[int, Json] = {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            _merge(block, event["delta"] | {"type": block["type"]})
        elif event["type"] == "message_delta":
            _merge(whole, event["delta"] | {"usage": event["usage"]})
    for block in blocks.values():
        if block["type"] == "tool_use":
            block["input"] = _arguments(block.pop("partial_json", ""))
    return whole | {"content": [blocks[index] for index in sorted(blocks)]}


def _arguments(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # cut short by the token limit
        return {}


_ASSEMBLERS: dict[bytes, Callable[[list[Json]], Json]] = {
    b"/v1/completions": _completion,
    b"/v1/chat/completions": _chat,
    b"/v1/responses": _response,
    b"/v1/messages": _message,
}


class Restream:
    def as_stream(self, path: bytes, fields: Fields) -> Fields | None:
        if path not in _ASSEMBLERS or bytes(fields.get("stream", b"null")) not in (b"null", b"false"):
            return None
        if "tools" in fields and bytes(fields.get("logprobs", b"")) == b"true":  # refused in a stream
            return None
        return {**fields, "stream": Raw(b"true"), "stream_options": Raw(b'{"include_usage":true}')}

    def assemble(self, path: bytes, events: list[bytes]) -> bytes:
        parsed = [msgspec.json.decode(event) for event in events if event != b"[DONE]"]
        return msgspec.json.encode(_ASSEMBLERS[path](parsed))
