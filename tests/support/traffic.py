"""Streamed requests to a service, each checked against the right answer."""

import contextlib
import json
import random
import threading
import uuid
from dataclasses import dataclass, field

import httpx

from sandbox.process import wait_until
from tests.support.simulator import expected_text
from tests.support.specs import MODEL

MAX_REQUESTS = 5000


def stream(url: str, tokens: int = 8, key: str = "") -> str | None:
    """Stream one completion of a new prompt from the simulator. Returns what was wrong with it."""
    prompt = " ".join(uuid.uuid4().hex[:6] for _ in range(80))

    def is_right(choices):
        return "".join(choice["text"] for choice in choices) == expected_text(prompt, tokens)

    return _streamed(f"{url}/v1/completions", {"prompt": prompt, "max_tokens": tokens}, key, is_right)


def stream_chat(url: str, tokens: int = 12, key: str = "") -> str | None:
    """The same for the real model, with one of several questions whose answers differ."""
    country, capital = random.choice((("France", "Paris"), ("Japan", "Tokyo"), ("Italy", "Rome")))
    question = {"role": "user", "content": f"What is the capital of {country}?"}

    def is_right(choices):
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        return capital in text and choices[-1]["finish_reason"]

    body = {"messages": [question], "max_tokens": tokens, "temperature": 0}
    return _streamed(f"{url}/v1/chat/completions", body, key, is_right)


def _streamed(url: str, body: dict, key: str, is_right) -> str | None:
    body, headers = body | {"model": MODEL, "stream": True}, {"authorization": f"Bearer {key}"} if key else {}
    try:
        response = httpx.post(url, json=body, headers=headers, timeout=120, trust_env=False, verify=False)
    except httpx.HTTPError as error:
        return repr(error)
    lines = [line for line in response.text.splitlines() if line and not line.startswith(":")]  # no comments
    events = [line.removeprefix("data: ") for line in lines]
    if response.status_code != 200 or events[-1:] != ["[DONE]"]:
        return f"{response.status_code}: {response.text[-300:]}"
    choices = [choice for event in events[:-1] for choice in json.loads(event).get("choices", ())]
    return None if is_right(choices) else f"wrong text: {response.text[-300:]}"


def wait_answer(url: str, key: str = "") -> None:
    def answered():
        assert stream(url, key=key) is None
        return True

    wait_until(answered, "a right answer")


@dataclass
class Tally:
    answered: int = 0
    failures: list[str] = field(default_factory=list)

    def wait_more(self, count: int) -> None:
        goal = self.answered + count
        wait_until(lambda: self.answered >= goal or self.failures, f"{count} more answers")


@contextlib.contextmanager
def streaming_load(url: str, clients: int, tokens: int, ask=stream, most: int = MAX_REQUESTS):
    """`ask` takes the place of `stream`, to send a key or to ask a real engine."""
    tally, stop, lock = Tally(), threading.Event(), threading.Lock()

    def client():
        for _ in range(most // clients):
            failure = ask(url, tokens)
            with lock:
                tally.answered += failure is None
                tally.failures += [failure] if failure else []
            if stop.is_set() or len(tally.failures) > 20:
                return

    threads = [threading.Thread(target=client) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield tally
    finally:
        stop.set()
        for thread in threads:
            thread.join()
