"""The splice for messages. The client has had the start of a first block, which is text."""

from tandem.engines.fields import Fields
from tandem.engines.resuming import CannotResume, Continuation, Obstacle, Output, Sent
from tandem.proxy.sidecar.resume.events import input_tokens
from tandem.proxy.sidecar.resume.notes import Facts
from tandem.proxy.sidecar.resume.splice import Event, Splice, encode


class MessageSplice(Splice):
    def __init__(self, fields: Fields, sent: Sent, facts: Facts, continuation: Continuation) -> None:
        super().__init__(fields, sent, facts, continuation)
        self._shift: int | None = None  # of the blocks' indexes. 1 if the continuation opens with no text

    def rewrite(self, event: Event) -> list[bytes]:
        kind = event["type"]
        if kind == "message_start":
            self.check_prompt(input_tokens(event["message"].get("usage") or {}))
            return []
        events = [event]
        if self._shift is None and kind in ("content_block_start", "message_delta"):
            block = event["content_block"]["type"] if kind == "content_block_start" else ""
            if block == "thinking":
                raise CannotResume(Obstacle.CHECK, "the answer began again")
            self._shift = int(block != "text")
            events = [{"type": "content_block_stop", "index": 0}, event] if self._shift else []
        if "index" in event:
            event["index"] += self._shift or 0
        if kind == "content_block_delta" and not event["index"]:
            text = event["delta"]["text"]
            event["delta"]["text"] = self.past_overlap(text)
            self.saw(Output(text=text))
            events = events if event["delta"]["text"] else []
        elif kind == "message_delta" or event.get("index"):
            self.saw(Output(), is_finish=True)
        if kind == "message_delta":
            self._adjust_usage(event["usage"])
        return [encode(each, is_named=True) for each in events]

    def _adjust_usage(self, usage: Event) -> None:
        """What it says of the prompt is what the first stream said."""
        first = self.facts.get("usage", {})
        usage |= {name: first.get(name, 0) for name in usage if name.endswith("input_tokens")}
        usage["output_tokens"] = self.output_tokens(usage["output_tokens"])
