"""Clients that stream chats and completions, and check each against the one right answer."""

import json
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import httpx

from bench.soak.record import Outcome, Request
from sandbox.simulator.text import chat_prompt, expected_text, tokenize

MODEL = "soak"
TIMEOUT = 60.0  # for a whole answer; several times what a restart takes
_MAX_REQUESTS = 20_000  # of each client
_OPENINGS = 12
_LONG_SHARE, _LONG_TOKENS = 0.02, 120  # these outlast a short drain

Json = dict[str, Any]


@dataclass(frozen=True)
class Expected:
    text: str
    prompt_tokens: int
    tokens: int


class Clients:
    def __init__(self, url: str, seed: int) -> None:
        self._url, self._seed = url, seed
        self.stop = threading.Event()
        self.ended: list[Request] = []
        self._open: dict[str, float] = {}  # when each request began

    def has_request_from_before(self, moment: float) -> bool:
        return any(began < moment for began in list(self._open.values()))

    def run_one(self, name: str) -> None:
        chance = random.Random(f"{self._seed} {name}")
        # Plain HTTP: load no certificates.
        with httpx.Client(base_url=self._url, timeout=TIMEOUT, trust_env=False, verify=False) as http:
            for number in range(_MAX_REQUESTS):
                request, arrivals = f"{name}-{number}", list[float]()
                self._open[request] = time.monotonic()
                outcome, detail = _ask(http, request, *_draw(chance), arrivals)
                pause = max(((after - before, after) for before, after in pairwise(arrivals)), default=(0, 0))
                self.ended.append(
                    Request(request, outcome, detail, self._open.pop(request), time.monotonic(), *pause)
                )
                if self.stop.wait(chance.uniform(0, 0.2)):
                    return


def _draw(chance: random.Random) -> tuple[Json, Expected]:
    opening = f"You are assistant {chance.randrange(_OPENINGS)}. " * 20
    question = " ".join(f"{chance.getrandbits(16):x}" for _ in range(chance.randint(5, 60)))
    tokens = _LONG_TOKENS if chance.random() < _LONG_SHARE else chance.randint(5, 30)
    body: Json = {"model": MODEL, "max_tokens": tokens, "stream": True}
    body["stream_options"] = {"include_usage": True}
    if chance.random() < 0.5:
        body["prompt"] = prompt = opening + question
    else:
        body["messages"] = [{"role": "system", "content": opening}, {"role": "user", "content": question}]
        prompt = chat_prompt(body["messages"])
    ids = tokenize(prompt)
    return body, Expected(expected_text(ids, tokens), len(ids), tokens)


def _ask(
    http: httpx.Client, request: str, body: Json, expected: Expected, arrivals: list[float]
) -> tuple[Outcome, str]:
    """Adds the time of each event to `arrivals`."""
    path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    deadline, events = time.monotonic() + TIMEOUT, []
    try:
        with http.stream("POST", path, json=body, headers={"x-request-id": request}) as answer:
            if answer.status_code != 200:
                return Outcome.FAILED, f"{answer.status_code} {answer.read()[:300]!r}"
            for line in answer.iter_lines():
                if time.monotonic() > deadline:
                    return Outcome.HUNG, f"unfinished after {TIMEOUT:g} s"
                if line.startswith("data: "):
                    events.append(line.removeprefix("data: "))
                    arrivals.append(time.monotonic())
    except httpx.TimeoutException:
        return Outcome.HUNG, f"silent for {TIMEOUT:g} s"
    except httpx.HTTPError as error:
        return Outcome.FAILED, repr(error)
    return classify(events, expected)


def classify(events: list[str], expected: Expected) -> tuple[Outcome, str]:
    try:
        chunks = [json.loads(event) for event in events if event != "[DONE]"]
    except ValueError:
        return Outcome.FAILED, "an event is not JSON"
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    text = "".join(each.get("text") or each.get("delta", {}).get("content") or "" for each in choices)
    error = next((chunk["error"] for chunk in chunks if "error" in chunk), None)
    whole = events[-1:] == ["[DONE]"] and not error
    if not expected.text.startswith(text) or (whole and text != expected.text):
        return Outcome.WRONG, f"{text!r}, not {expected.text!r}"
    if whole:
        seams = "; ".join(_seams(chunks, choices, expected))
        return Outcome.WRONG if seams else Outcome.ANSWERED, seams
    if error:
        return Outcome.BROKEN if text else Outcome.FAILED, str(error)
    return Outcome.FAILED, "the stream ended with no word of an error"


def _seams(chunks: list[Json], choices: list[Json], expected: Expected) -> Iterator[str]:
    """The ways in which a stream with the right text differs from one engine's."""
    if len(names := {(chunk.get("id"), chunk.get("created")) for chunk in chunks}) > 1:
        yield f"several ids or times: {names}"
    if (ends := [each["finish_reason"] for each in choices if each.get("finish_reason")]) != ["length"]:
        yield f"the finish reasons are {ends}"
    if any("role" in each.get("delta", {}) for each in choices[1:]):
        yield "it opens twice"
    if any(each.get("token_ids") or each.get("prompt_token_ids") for each in (*chunks, *choices)):
        yield "it has token ids that were not asked for"
    usages = [chunk["usage"] for chunk in chunks if chunk.get("usage")]
    counts = [(usage["prompt_tokens"], usage["completion_tokens"]) for usage in usages]
    if counts != [(expected.prompt_tokens, expected.tokens)]:
        yield f"its usage is {counts}, not {expected.prompt_tokens} and {expected.tokens}"
