"""Requests and answers of vLLM's generation routes."""

import json
from collections.abc import Iterable
from typing import Any

from tests.contract.engines import MODEL, Engine

COMPLETIONS, CHAT, RESPONSES, MESSAGES = ROUTES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
)
Json = dict[str, Any]


def request(route: str, prompt: str, limit: int = 4) -> Json:
    """Greedy, and with a prompt like `story` it runs to its limit."""
    body = {"model": MODEL, "temperature": 0}
    if route == COMPLETIONS:
        return body | {"prompt": prompt, "max_tokens": limit}
    if route == RESPONSES:
        return body | {"input": prompt, "max_output_tokens": limit}
    return body | {"messages": [{"role": "user", "content": prompt}], "max_tokens": limit}


def endless(route: str, prompt: str) -> Json:
    return request(route, prompt, 800) | {"ignore_eos": True}


def story(label: str, colour: str = "green", lines: int = 24) -> str:
    """At the default length, between one and two blocks. `label` keeps it out of other tests' caches."""
    return f"{label}\n" + f"The secret colour is {colour}. " * lines + "The secret colour is"


def text_of(route: str, answer: Json) -> str:
    if route == RESPONSES:
        return answer["output"][0]["content"][0]["text"]
    if route == MESSAGES:
        return answer["content"][0]["text"]
    choice = answer["choices"][0]
    return choice["text"] if route == COMPLETIONS else choice["message"]["content"]


def events(lines: Iterable[str]) -> list[Any]:
    data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def kind(event: Any) -> str:
    """What sort of event this is, on any route."""
    if event == "[DONE]":
        return event
    if "type" in event:
        return event["type"]
    if "error" in event:
        return "error"
    if not event["choices"]:
        return "usage"
    return "role" if "role" in event["choices"][0].get("delta", {}) else "token"


def kinds(stream: Iterable[Any]) -> list[str]:
    """The sorts of a stream's events, with repeats folded."""
    every = [kind(event) for event in stream]
    return [each for index, each in enumerate(every) if every[index - 1 : index] != [each]]


def hand_over(prefill: Engine, route: str, body: Json) -> Json:
    """The first step of a hand-off. Returns what the second adds to the request."""
    limit = "max_output_tokens" if route == RESPONSES else "max_tokens"
    answer = prefill.post(route, body | {limit: 1, "kv_transfer_params": {"do_remote_decode": True}})
    return {"kv_transfer_params": answer.raise_for_status().json()["kv_transfer_params"]}
