"""SGLang continues from text, which it adds to the rendered prompt untrimmed. Chat streams have no ids."""

from typing import Final

from tandem.engines import resuming
from tandem.engines.fields import NULL, NULL_OR_FALSE, TRUE, Fields, raw
from tandem.engines.resuming import Ask, CannotResume, Continuation, Obstacle, Output, Sent

_GRAMMARS: Final = ("regex", "ebnf", "json_schema", "structural_tag")
_PLAIN: Final = {
    **dict.fromkeys(("stop_regex", "input_ids", "custom_logit_processor", "rid"), NULL),
    **dict.fromkeys(("return_token_ids", "return_hidden_states", "continue_final_message"), NULL_OR_FALSE),
}
_LIMITS: Final = ("max_completion_tokens", "max_tokens")


class FinalMessage:
    def recording_fields(self, path: bytes, fields: Fields) -> Fields:
        if path not in (resuming.CHAT, resuming.COMPLETIONS):
            raise CannotResume(Obstacle.UNSUPPORTED)
        resuming.refuse_what_cannot_resume(fields, _GRAMMARS, _PLAIN)
        return {}

    async def continuation(
        self, path: bytes, fields: Fields, sent: Sent, ask: Ask, tries: int
    ) -> Continuation:
        if sent.reasoning:
            raise CannotResume(Obstacle.UNSUPPORTED, "it drops the thinking of a last message")
        kept, overlap = resuming.split_overlap(sent.text, fields, tries)
        if not kept:
            return Continuation(fields, 0, overlap)
        if path == resuming.COMPLETIONS:
            first = resuming.text_prompt(fields)
            moved = await _count(first + kept, ask) - await _count(first, ask)
            fields = resuming.COMPLETION_DEFAULTS | fields | {"prompt": raw(first + kept)}
        else:
            resuming.refuse_last_assistant_message(fields["messages"])
            moved = await _count(kept, ask)
            messages = resuming.appended(fields["messages"], {"role": "assistant", "content": kept})
            fields = fields | {"messages": messages, "continue_final_message": TRUE}
        rest, is_spent = resuming.lowered(fields, _LIMITS, moved)
        return Continuation(rest, moved, overlap, is_spent=is_spent)

    async def check(self, sent: Sent, first: Output, ask: Ask) -> None:
        """With no ids, there is nothing to compare."""


async def _count(text: str, ask: Ask) -> int:
    return len(await resuming.tokenize(text, ask))
