"""Chat and completions: the same request, with the prompt's and the answer's token ids as its prompt.

On chat they go in `kv_transfer_params.prompt_token_ids`, which skips the template, keeps the parsers, and
needs no connector. The ids must end at a point where the engine held nothing back:

| It holds back | Else | So |
| --- | --- | --- |
| Half a character | vLLM would stream the whole prompt | Go back to an earlier mark |
| What may begin a marker, such as `<tool_call>` | The call would come as text | The same |
| With `stop`, one character less than the longest | They would be lost | Carry them over |
"""

import re
from collections import Counter
from typing import Final

import msgspec
from msgspec import Raw

from tandem.engines import resuming
from tandem.engines.fields import TRUE, Fields, is_true, raw
from tandem.engines.resuming import Ask, CannotResume, Continuation, Mark, Obstacle, Output, Sent

_LIMITS: Final = ("max_completion_tokens", "max_tokens")
_COMPARED: Final = 64  # characters
_MAX_BIASES: Final = 1024  # with more, the GPU's model runner raises an error
_PROSE: Final = re.compile(r"""[\w\s.,;:!?'"()*#=+-]*""")  # no marker is made of these alone
_BARE_CALL: Final = re.compile(r"\s*(?:\{|\[(?![A-Z_]+\]))")
_LONGEST_MARKER: Final = 64


async def detokenize(ids: list[int], ask: Ask) -> str:
    return str((await ask(b"/detokenize", {"tokens": ids}))["prompt"]) if ids else ""


async def continuation(path: bytes, fields: Fields, sent: Sent, ask: Ask, tries: int) -> Continuation:
    stops = _stops(fields)
    lag = max(map(len, stops), default=1) - 1
    if not sent.prompt_ids or (lag and resuming.value_of(fields, "min_tokens", int)):
        raise CannotResume(Obstacle.UNSUPPORTED, "there are no ids, or `stop` comes with `min_tokens`")
    has_parser = bool(sent.reasoning) or resuming.is_set(fields, "tools")
    mark, carry = await _last_clean_mark(sent, lag, has_parser, ask)
    ids = sent.ids[: mark.ids]
    if len(ids) < len(sent.ids) and _shows_tokens(fields):
        raise CannotResume(Obstacle.UNSUPPORTED, "the client would get some tokens twice")
    prompt = b"[%b%b%b" % (sent.prompt_ids, b"," if ids else b"", msgspec.json.encode(ids)[1:])
    if path == resuming.COMPLETIONS:
        fields = resuming.COMPLETION_DEFAULTS | fields
        edits = {"prompt": Raw(prompt)}
    else:
        edits = {"kv_transfer_params": Raw(b'{"prompt_token_ids":%b}' % prompt)}
    if lag:
        edits["include_stop_str_in_output"] = TRUE
    if not tries:  # speculative decoding refuses a bias
        edits |= _penalties_as_bias(fields, ids)
    rest, is_spent = resuming.lowered(fields, _LIMITS, len(ids))
    overlap = sent.text[mark.text :] if sent.text else sent.reasoning[mark.reasoning :]
    count = sent.prompt_tokens + len(ids)
    return Continuation(rest | edits, len(ids), overlap, count, is_spent, stops if lag else (), carry)


def _stops(fields: Fields) -> tuple[str, ...]:
    given = resuming.value_of(fields, "stop", str | list[str]) or ()
    return (given,) if isinstance(given, str) else tuple(filter(None, given))


def _shows_tokens(fields: Fields) -> bool:
    has_logprobs = resuming.is_set(fields, "logprobs") and bytes(fields["logprobs"]) != b"false"
    return has_logprobs or is_true(fields, "return_token_ids")


async def _last_clean_mark(sent: Sent, lag: int, has_parser: bool, ask: Ask) -> tuple[Mark, str]:
    """With the text that the engine had made by then, and not sent."""
    for mark in reversed(sent.marks):
        if sent.text and mark.reasoning < len(sent.reasoning):
            break  # an overlap lies in the thinking or in the text, and never in both
        made = await detokenize(sent.ids[: mark.ids], ask)
        shown = sent.text[: mark.text] or sent.reasoning[: mark.reasoning]
        passed, carry = (made[:-lag], made[-lag:]) if lag else (made, "")
        # A tokenizer may drop the space that opens a text.
        is_aligned = passed.endswith(shown[-_COMPARED:].lstrip(" ")) and not made.endswith("\ufffd")
        if is_aligned and (not has_parser or _PROSE.fullmatch(carry)):
            return mark, carry
        if lag:
            break  # new tokens could complete a stop string whose start the client has
    raise CannotResume(Obstacle.CHECK, "the token ids do not end where the sent text does")


def _penalties_as_bias(fields: Fields, ids: list[int]) -> Fields:
    """vLLM penalizes only its own output, so the tokens that moved into the prompt get a `logit_bias`.

    One that is generated again then gets the presence penalty twice.
    """
    frequency = resuming.value_of(fields, "frequency_penalty", float) or 0.0
    presence = resuming.value_of(fields, "presence_penalty", float) or 0.0
    if not (frequency or presence):
        return {}
    bias: dict[str, float] = resuming.value_of(fields, "logit_bias", dict[str, float]) or {}
    for token, count in Counter(ids).most_common(max(_MAX_BIASES - len(bias), 0)):
        bias[str(token)] = bias.get(str(token), 0.0) - frequency * count - presence
    return {"logit_bias": raw(bias)}


def check_start(sent: Sent, first: Output, made: str) -> None:
    """A parser starts anew, and some then take the rest of an answer for something else.

    `made` is the text of the continuation's first ids, and `first` is what the parser made of it.
    """
    shown = first.reasoning.strip() or first.text.strip()
    swallowed = made[: made.rfind(shown)].strip() if shown and shown in made else "" if shown else made
    if len(shown) > len(made):  # more than its tokens hold, so it comes from the prompt
        is_sound = False
    elif first.has_call:
        is_sound = not (sent.text and _BARE_CALL.match(made))  # it is a call only at the start of an answer
    elif not shown:  # the answer has ended
        is_sound = len(swallowed) <= _LONGEST_MARKER
    elif sent.text or first.reasoning.strip():
        is_sound = not swallowed
    else:  # the thinking has ended, which takes a marker
        is_sound = 0 < len(swallowed) <= _LONGEST_MARKER
    if not is_sound:
        raise CannotResume(Obstacle.CHECK, "the engine's parser does not go on from where it was")
