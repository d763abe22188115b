"""Unstreamed answers, put together from streams.

llama.cpp looks for a departed client only after a second in which no slot produced anything. So while
it has other work, an abandoned unstreamed request keeps its slot to the end of its context. A stream's
next write fails at once.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from tandem.engines.fields import NULL, NULL_OR_FALSE, TRUE, Fields, has_only, is_true, raw, without

Json = dict[str, Any]

_NATIVE = b"/completion"
_STREAMED_ONLY_AS = {"stream": NULL_OR_FALSE, "response_fields": NULL}  # those would thin out the last event
_WITH_USAGE = raw({"include_usage": True})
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


def _native(events: list[Json], fields: Fields) -> Json | list[Json]:
    """One answer for each prompt and choice. Its last event has all but what was streamed."""
    answers = {event["index"]: event for event in events if event["stop"]}
    for event in events:
        if not event["stop"]:
            answer = answers[event["index"]]
            answer["content"] += event["content"]
            answer["tokens"] += event["tokens"] if is_true(fields, "return_tokens") else []
            for probability in event.get("completion_probabilities", ()):
                answer.setdefault("completion_probabilities", []).append(probability)
    for answer in answers.values():
        answer["generation_settings"]["stream"] = False
    return answers[0] if len(answers) == 1 else [answers[index] for index in sorted(answers)]


class Restream:
    def as_stream(self, path: bytes, fields: Fields) -> Fields | None:
        if (path not in _ASSEMBLERS and path != _NATIVE) or not has_only(fields, _STREAMED_ONLY_AS):
            return None
        if "tools" in fields and is_true(fields, "logprobs"):  # refused in a stream
            return None
        return without(fields, ["return_progress"]) | {"stream": TRUE, "stream_options": _WITH_USAGE}

    def assemble(self, path: bytes, fields: Fields, events: list[bytes]) -> bytes:
        parsed = [msgspec.json.decode(event) for event in events if event != b"[DONE]"]
        return msgspec.json.encode(_native(parsed, fields) if path == _NATIVE else _ASSEMBLERS[path](parsed))
