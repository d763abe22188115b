"""The notes that say what a client has had of an answer. Other releases read them, so they only gain facts.

Each line of a note is one step: `[text, ids, reasoning, facts]`, less the empty ones at its end. A later fact
replaces an earlier one.

| Fact | Is |
| --- | --- |
| `prompt_ids`, `prompt_tokens` | What the engine said of the prompt |
| `kept` | Of the earlier ids, how many a continuation went on from |
| Any other | What a splice needs of the first stream, such as its id |
"""

import re
from collections import deque
from typing import Final

import msgspec
from msgspec import Raw

from tandem.engines.bounded_json import SMALL_BYTES
from tandem.engines.resuming import CannotResume, Mark, Obstacle, Sent
from tandem.proxy import frames

Facts = dict[str, Raw]

_MARKS: Final = 8
_NOTE: Final = re.compile(rb"[^\n%b]+" % frames.END)
_IDS: Final = re.compile(rb"\[([\d, ]+)\]")
_PROMPT_IDS: Final = re.compile(rb'"prompt_ids":\[[\d, ]+\]')
_KNOWN: Final = {"prompt_ids", "prompt_tokens", "id", "created", "usage", "response", "item", "sequence"}


class Step(msgspec.Struct, array_like=True, gc=False):
    text: str = ""
    ids: list[int] = []
    reasoning: str = ""
    facts: Facts = {}


_encode: Final = msgspec.json.Encoder().encode
_decode: Final = msgspec.json.Decoder(Step).decode


def write(step: Step) -> bytes:
    if step.facts:
        return _encode(step)
    if step.reasoning:
        return _encode((step.text, step.ids, step.reasoning))
    return _encode((step.text, step.ids) if step.ids else (step.text,))


def read(journal: bytes) -> tuple[Sent, Facts]:
    """`journal` is a stream's notes, each with its frame's last byte."""
    sent, facts, marks = Sent(), Facts(), deque[Mark](maxlen=_MARKS)
    texts, thoughts, mark = [], [], Mark(0, 0, 0)
    marks.append(mark)
    for found in _NOTE.finditer(journal):
        if len(found[0]) - len(next(iter(_PROMPT_IDS.findall(found[0])), b"")) > SMALL_BYTES:
            raise CannotResume(Obstacle.MEMORY, "a step is too large")  # it could be a million objects
        step = _decode(found[0])
        if step.reasoning and mark.text:
            raise CannotResume(Obstacle.UNSUPPORTED, "thinking came after text")
        if "kept" in step.facts:
            del sent.ids[int(bytes(step.facts["kept"])) :]
            marks = deque((each for each in marks if each.ids <= len(sent.ids)), _MARKS)
        facts |= {name: value for name, value in step.facts.items() if name in _KNOWN}
        sent.ids += step.ids
        texts.append(step.text)
        thoughts.append(step.reasoning)
        mark = Mark(len(sent.ids), mark.reasoning + len(step.reasoning), mark.text + len(step.text))
        marks.append(mark)
    sent.text, sent.reasoning, sent.marks = "".join(texts), "".join(thoughts), list(marks)
    if prompt := _IDS.fullmatch(bytes(facts.pop("prompt_ids", Raw()))):
        sent.prompt_ids, sent.prompt_tokens = prompt[1], prompt[1].count(b",") + 1
    elif "prompt_tokens" in facts:
        sent.prompt_tokens = int(bytes(facts["prompt_tokens"]))
    return sent, facts
