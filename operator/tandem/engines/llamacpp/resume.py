"""llama.cpp continues from text: a last assistant message, or a longer prompt.

Its streams leave out the ids of the tokens inside a character, and its chat route takes none.
"""

from typing import Final

from tandem.engines import resuming
from tandem.engines.fields import NULL_OR_FALSE, NULL_OR_ONE, Fields, raw
from tandem.engines.resuming import Ask, CannotResume, Continuation, Obstacle, Output, Sent

_GRAMMARS: Final = ("grammar", "json_schema")
_PLAIN: Final = {"n_cmpl": NULL_OR_ONE, "return_progress": NULL_OR_FALSE, "verbose": NULL_OR_FALSE}
_LIMITS: Final = ("n_predict", "max_output_tokens", "max_completion_tokens", "max_tokens")
_TEMPLATE_FIELDS: Final = ("chat_template_kwargs", "reasoning_format", "reasoning_effort")


class ResumeByText:
    def recording_fields(self, path: bytes, fields: Fields) -> Fields:
        resuming.refuse_what_cannot_resume(fields, _GRAMMARS, _PLAIN)
        return {}

    async def continuation(
        self, path: bytes, fields: Fields, sent: Sent, ask: Ask, tries: int
    ) -> Continuation:
        # After thinking, some text must stay, or the template would open the thinking again.
        is_whole = bool(tries or (sent.reasoning and sent.text and not sent.text.strip(" \t\r\n.")))
        kept, overlap = resuming.split_overlap(sent.text or sent.reasoning, fields, is_whole)
        if not kept:
            return Continuation(fields, 0, overlap)
        if path == resuming.COMPLETIONS:
            first = resuming.text_prompt(fields)
            longer = first + kept
            edit = {"prompt": raw(longer)}
        else:
            message = {"role": "assistant", "content": kept if sent.text else ""}
            if sent.reasoning:
                thought = await _whole_thought(fields, sent, ask) if sent.text else kept
                message["reasoning_content"] = thought
            edit = _with_message(path, fields, message)
            first, longer = await _render(fields, ask), await _render(fields, ask, message)
            if not (longer.startswith(first.rstrip()) and longer.endswith(kept)):
                raise CannotResume(Obstacle.CHECK, "its template does not continue a last assistant message")
        moved = await _count(longer, ask) - await _count(first, ask)
        rest, is_spent = resuming.lowered(fields, _LIMITS, moved)
        return Continuation(rest | edit, moved, overlap, is_spent=is_spent)

    async def check(self, sent: Sent, first: Output, ask: Ask) -> None:
        """The template was checked before."""


def _with_message(path: bytes, fields: Fields, message: dict[str, str]) -> Fields:
    if path != resuming.RESPONSES:
        resuming.refuse_last_assistant_message(fields["messages"])
        return {"messages": resuming.appended(fields["messages"], message)}
    items = resuming.response_items(fields)
    resuming.refuse_last_assistant_message(items)
    part = {"type": "output_text", "text": message["content"]}
    return {"input": resuming.appended(items, {"type": "message", "role": "assistant", "content": [part]})}


async def _whole_thought(fields: Fields, sent: Sent, ask: Ask) -> str:
    """The stream has the white space before the closing marker, and most templates write that again."""
    trimmed = sent.reasoning.rstrip()
    prompt = await _render(fields, ask, {"role": "assistant", "content": "A", "reasoning_content": trimmed})
    return trimmed if sent.reasoning in prompt else sent.reasoning


async def _render(fields: Fields, ask: Ask, *answer: object) -> str:
    """A short conversation stands in for the client's: this route takes only the chat format."""
    body = {**resuming.picked(fields, _TEMPLATE_FIELDS), "messages": [resuming.SAMPLE_QUESTION, *answer]}
    return str((await ask(b"/apply-template", body))["prompt"])


async def _count(text: str, ask: Ask) -> int:
    return len((await ask(b"/tokenize", {"content": text}))["tokens"])
