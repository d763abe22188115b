"""Messages and responses, whose streams have no token ids: the sent text is tokenized again."""

from typing import Final

import msgspec

from tandem.engines import resuming
from tandem.engines.bounded_json import MAX_ITEMS, first_items
from tandem.engines.fields import FALSE, Fields, raw
from tandem.engines.resuming import Ask, CannotResume, Continuation, Obstacle, Sent

_TEMPLATE_FIELDS: Final = ("model", "chat_template_kwargs", "reasoning")
_BILLING_HINT: Final = "x-anthropic-billing-header"  # vLLM drops a system block that begins so
_WORD: Final = "Hello"


class _Block(msgspec.Struct):
    type: str
    text: str


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Block]


def refuse_what_needs_ids(path: bytes, fields: Fields) -> None:
    """A stop string makes the text lag, and end inside a token. Messages have their own format for tools."""
    names = ("stop_sequences", "tools") if path == resuming.MESSAGES else ("stop", "include")
    if any(resuming.is_set(fields, name) for name in names):
        raise CannotResume(Obstacle.UNSUPPORTED)


async def of_message(fields: Fields, sent: Sent, ask: Ask) -> Continuation:
    """A last assistant message would start a new turn, so this goes by the ids of the same chat."""
    kept, overlap = resuming.split_overlap(sent.text, fields, 0)
    chat = {**resuming.picked(fields, _TEMPLATE_FIELDS), "messages": _as_chat(fields)}
    prompt = (await ask(b"/tokenize", chat))["tokens"]
    if len(prompt) != sent.prompt_tokens:
        raise CannotResume(Obstacle.CHECK, "the prompt has another length than it had")
    made = await resuming.tokenize(kept, ask)
    rest, is_spent = resuming.lowered(fields, ["max_tokens"], len(made))
    rest["kv_transfer_params"] = raw({"prompt_token_ids": prompt + made})
    return Continuation(rest, len(made), overlap, len(prompt) + len(made), is_spent)


def _as_chat(fields: Fields) -> list[_Message]:
    """Anything but text fails to decode."""
    if len(items := first_items(fields["messages"])) == MAX_ITEMS:
        raise CannotResume(Obstacle.UNSUPPORTED, "the conversation has too many messages")
    messages = [msgspec.json.decode(item, type=_Message) for item in items]
    for message in messages:
        if isinstance(message.content, list) and len(message.content) == 1:
            message.content = message.content[0].text
    system = resuming.value_of(fields, "system", str | list[_Block]) or ""
    if isinstance(system, list):
        system = "".join(block.text for block in system if not block.text.startswith(_BILLING_HINT))
    return [_Message("system", system), *messages] if system else messages


async def of_response(fields: Fields, sent: Sent, ask: Ask) -> Continuation:
    """White space always stays out, since a template may trim it."""
    kept, overlap = resuming.split_overlap(sent.text, fields, 0)
    # The new pod would store only the rest of the answer, under an id that nobody learns.
    fields = fields | {"store": FALSE}
    if not kept:
        return Continuation(fields, 0, overlap)
    items = resuming.response_items(fields)
    resuming.refuse_last_assistant_message(items)
    added = await _input_tokens(fields, ask, _unfinished(_WORD)) - await _input_tokens(fields, ask)
    if added != len(await resuming.tokenize(_WORD, ask)):
        raise CannotResume(Obstacle.CHECK, "its template does not continue an unfinished message")
    moved = len(await resuming.tokenize(kept, ask))
    rest, is_spent = resuming.lowered(fields, ["max_output_tokens"], moved)
    rest["input"] = resuming.appended(items, _unfinished(kept))
    return Continuation(rest, moved, overlap, is_spent=is_spent)


def _unfinished(text: str) -> object:
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "id": "msg_0", "role": "assistant", "status": "in_progress", "content": [part]}


async def _input_tokens(fields: Fields, ask: Ask, *answer: object) -> int:
    """Of a short conversation. The route tells a prompt's length only at the end of its answer."""
    body = {"input": [resuming.SAMPLE_QUESTION, *answer], "max_output_tokens": 1, "store": False}
    whole = await ask(resuming.RESPONSES, {**resuming.picked(fields, _TEMPLATE_FIELDS), **body})
    return int(whole["usage"]["input_tokens"])
