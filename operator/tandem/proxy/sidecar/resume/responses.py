"""The splice for responses. The client has had the start of a first item, which is a message.

The last events repeat the whole text, so this keeps it.
"""

from typing import Final

from tandem.engines import resuming
from tandem.engines.fields import Fields
from tandem.engines.resuming import CannotResume, Continuation, Obstacle, Output, Sent
from tandem.proxy.sidecar.resume.notes import Facts
from tandem.proxy.sidecar.resume.splice import Event, Splice, encode

_OPENING: Final = ("response.created", "response.in_progress")
_LAST: Final = ("response.completed", "response.incomplete")
_ADDED: Final = "response.output_item.added"


class ResponseSplice(Splice):
    def __init__(self, fields: Fields, sent: Sent, facts: Facts, continuation: Continuation) -> None:
        super().__init__(fields, sent, facts, continuation)
        self._texts = [sent.text]
        self._limit = resuming.value_of(fields, "max_output_tokens", int)
        self._item_id = self.facts["item"]["id"]
        self._new_id: str | None = None  # of the message that goes on. Empty if the continuation has none

    def rewrite(self, event: Event) -> list[bytes]:
        kind, events = event["type"], [event]
        if kind in _OPENING:
            return []
        if self._new_id is None and kind in (_ADDED, *_LAST):
            events = self._open(event)
        elif self._new_id and self._new_id in (event.get("item_id"), event.get("item", {}).get("id")):
            events = self._continue_message(event)
        elif kind == _ADDED or kind in _LAST:
            self.saw(Output(), is_finish=True)
        if not self._new_id and "output_index" in event:
            event["output_index"] += 1
        if kind in _LAST:
            self._adjust_response(event["response"])
        for each in events if "sequence" in self.facts else ():
            each["sequence_number"] = self.facts["sequence"] = self.facts["sequence"] + 1
        return [encode(each, is_named=True) for each in events]

    def _open(self, event: Event) -> list[Event]:
        item = event.get("item", {})
        if item.get("type") == "reasoning":
            raise CannotResume(Obstacle.CHECK, "the answer began again")
        self._new_id = item["id"] if item.get("type") == "message" else ""
        if self._new_id:
            return []
        self.saw(Output(), is_finish=True)
        place, whole = {"item_id": self._item_id, "output_index": 0, "content_index": 0}, self._whole_item({})
        part = whole["content"][0]
        return [
            {"type": "response.output_text.done", **place, "text": part["text"], "logprobs": []},
            {"type": "response.content_part.done", **place, "part": part},
            {"type": "response.output_item.done", "output_index": 0, "item": whole},
            event,
        ]

    def _continue_message(self, event: Event) -> list[Event]:
        kind = event["type"]
        if "item_id" in event:
            event["item_id"] = self._item_id
        if kind == "response.output_text.delta":
            text = event["delta"]
            event["delta"] = self.past_overlap(text)
            self._texts.append(event["delta"])
            self.saw(Output(text=text))
            return [event] if event["delta"] else []
        if kind == "response.output_item.done":
            event["item"] = self._whole_item(event["item"])
        elif kind.endswith(".done"):
            event.get("part", event)["text"] = "".join(self._texts)
        return [] if kind == "response.content_part.added" else [event]

    def _whole_item(self, item: Event) -> Event:
        item = item or self.facts["item"] | {"status": "completed"}
        part = (item.get("content") or [{"type": "output_text", "annotations": []}])[0]
        return item | {"id": self._item_id, "content": [part | {"text": "".join(self._texts)}]}

    def _adjust_response(self, response: Event) -> None:
        response |= self.facts.get("response", {})
        if response.get("max_output_tokens"):
            response["max_output_tokens"] = self._limit or response["max_output_tokens"] + self.moved
        output = response.get("output") or []
        own = output.pop(0) if output and output[0]["type"] == "message" else {}
        response["output"] = [self._whole_item(own), *output]
        if usage := response.get("usage"):
            prompt, made = usage["input_tokens"] - self.moved, self.output_tokens(usage["output_tokens"])
            usage |= {"input_tokens": prompt, "output_tokens": made, "total_tokens": prompt + made}
            if (details := usage.get("input_tokens_details") or {}).get("cached_tokens"):
                details["cached_tokens"] = min(details["cached_tokens"], prompt)
