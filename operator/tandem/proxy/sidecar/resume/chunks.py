"""The splice for chat and completions."""

from typing import Any, Final

from tandem.engines import resuming
from tandem.engines.fields import Fields
from tandem.engines.resuming import Continuation, Output, Sent
from tandem.proxy import sse
from tandem.proxy.sidecar.resume.notes import Facts
from tandem.proxy.sidecar.resume.splice import Event, Splice, encode

_THINKING: Final = ("reasoning", "reasoning_content")


class StopStrings:
    """Matches them across the cut. It lags as the engine does, so that the stream can be resumed again."""

    def __init__(self, stops: tuple[str, ...], carry: str) -> None:
        self._stops, self._held = stops, carry
        self._lag = max(map(len, stops)) - 1
        self.found = ""

    def feed(self, text: str) -> str:
        text = self._held + text
        if matches := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            at, self.found = min(matches)
            self._held = ""
            return text[:at]
        self._held = text[-self._lag :]
        return text[: -self._lag]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class ChunkSplice(Splice):
    def __init__(self, fields: Fields, sent: Sent, facts: Facts, continuation: Continuation) -> None:
        super().__init__(fields, sent, facts, continuation)
        self._stops = StopStrings(continuation.stops, continuation.carry) if continuation.stops else None
        self._is_thinking = not sent.text  # where the text that `_stops` holds belongs
        options = resuming.value_of(fields, "stream_options", dict[str, Any]) or {}
        self._wants_usage = bool(options.get("include_usage"))
        self._offset = len(sent.text) - len(continuation.overlap) + len(continuation.carry)
        self._usage: Event = {"prompt_tokens": continuation.prompt_tokens, "completion_tokens": 0}
        self._reasoning_tokens = _tokens_of_thinking(sent, continuation.moved)

    def rewrite(self, event: Event) -> list[bytes]:
        event |= {name: self.facts[name] for name in ("id", "created") if name in self.facts}
        if event.get("usage"):
            self._adjust_usage(event["usage"])
        if not event["choices"]:
            return [encode(event)]
        choice = event["choices"][0]
        for holder in (event, choice):
            if holder.get("prompt_token_ids"):
                self.check_prompt(len(holder["prompt_token_ids"]))
                holder["prompt_token_ids"] = None
        delta = choice.get("delta")
        is_opening = bool(delta and delta.pop("role", None))
        has_finished = bool(choice.get("finish_reason"))
        output = self._adjust_text(choice)
        self._adjust_logprobs(choice, output)
        self._count(output)
        self.saw(output, is_finish=bool(choice.get("finish_reason")))
        if is_opening and not (any(delta.values()) or output.ids or choice.get("finish_reason")):
            return []
        if choice.get("finish_reason") and not has_finished:
            return [encode(event), *self._end(event)]
        return [encode(event)]

    def _count(self, output: Output) -> None:
        """For an answer that we end ourselves, and whose usage the engine therefore never tells."""
        self._usage["completion_tokens"] += len(output.ids)
        if self._reasoning_tokens or output.reasoning:
            details = self._usage.setdefault("completion_tokens_details", {"reasoning_tokens": 0})
            details["reasoning_tokens"] += len(output.ids) if output.reasoning else 0

    def _adjust_text(self, choice: Event) -> Output:
        """Returns what the engine said."""
        holder, key = (choice["delta"], "content") if "delta" in choice else (choice, "text")
        thinking = [name for name in _THINKING if holder.get(name)]
        reasoning, text = holder[thinking[0]] if thinking else "", holder.get(key) or ""
        output = Output(reasoning, text, choice.get("token_ids") or [], bool(holder.get("tool_calls")))
        if self._stops:
            reasoning, text = self._match_stops(self._stops, output, choice)
        reasoning, text = self.past_overlap(reasoning, is_reasoning=True), self.past_overlap(text)
        if reasoning or thinking:
            holder |= dict.fromkeys(thinking or _THINKING[:1], reasoning)
        if text or output.text:
            holder[key] = text
        if self.is_spent:
            holder.pop("tool_calls", None)
        return output

    def _match_stops(self, stops: StopStrings, output: Output, choice: Event) -> tuple[str, str]:
        reasoning = stops.feed(output.reasoning) if output.reasoning else ""
        ends = output.has_call or choice.get("finish_reason")
        if self._is_thinking and (output.text or ends):
            reasoning += stops.flush()
            self._is_thinking = False
        text = stops.feed(output.text) if output.text and not stops.found else ""
        if ends:
            text += stops.flush()
        if stops.found:
            choice |= {"finish_reason": "stop", "stop_reason": stops.found}
        return reasoning, text

    def _adjust_logprobs(self, choice: Event, output: Output) -> None:
        if not choice.get("logprobs"):
            return
        is_overlap = output.text and not (choice.get("text") or choice.get("delta", {}).get("content"))
        if is_overlap and not self._stops:
            choice["logprobs"] = None
        elif offsets := choice["logprobs"].get("text_offset"):
            offsets[:] = [each + self._offset for each in offsets]

    def _adjust_usage(self, usage: Event) -> None:
        prompt, made = usage["prompt_tokens"] - self.moved, self.output_tokens(usage["completion_tokens"])
        usage |= {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        details = usage.get("prompt_tokens_details") or {}
        details |= {name: min(count, prompt) for name, count in details.items() if isinstance(count, int)}
        details = usage.get("completion_tokens_details") or {}
        if "reasoning_tokens" in details:
            details["reasoning_tokens"] = min(
                (details["reasoning_tokens"] or 0) + self._reasoning_tokens, made
            )

    def _end(self, last: Event) -> list[bytes]:
        """A stop string lay across the cut, so the engine would go on."""
        self.has_ended = True
        self._adjust_usage(self._usage)
        head = {name: last[name] for name in ("id", "object", "created", "model") if name in last}
        usage = [encode(head | {"choices": [], "usage": self._usage})] if self._wants_usage else []
        return [*usage, sse.event(b"[DONE]")]


def _tokens_of_thinking(sent: Sent, moved: int) -> int:
    """Once text has followed, this is an estimate by length."""
    return round(moved * len(sent.reasoning) / (len(sent.reasoning) + len(sent.text)))
