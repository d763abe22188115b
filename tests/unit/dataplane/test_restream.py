"""What the small real model cannot be made to say: tool calls, reasoning, and choices out of order."""

import json

from tandem.engines.llamacpp.restream import Restream


def assemble(path, *events):
    return json.loads(Restream().assemble(path, {}, [json.dumps(event).encode() for event in events]))


def test_a_chats_tool_calls_and_choices_are_joined_by_index():
    def delta(index, finish=None, **fields):
        return {"choices": [{"index": index, "finish_reason": finish, "delta": fields}]}

    call = {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a"'}}
    whole = assemble(
        b"/v1/chat/completions",
        delta(1, role="assistant", content=None),
        delta(0, "stop", role="assistant", content="no"),
        delta(1, reasoning_content="hm"),
        delta(1, reasoning_content="m", tool_calls=[call]),
        delta(1, "tool_calls", tool_calls=[{"index": 0, "function": {"arguments": ":1}"}}]),
    )
    assert [choice["finish_reason"] for choice in whole["choices"]] == ["stop", "tool_calls"]
    assert whole["choices"][1]["message"] == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "hmm",
        "tool_calls": [{"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}],
    }


def test_a_messages_tool_input_is_parsed():
    def delta(text):
        return {"type": "content_block_delta", "index": 0, "delta": {"type": "json", "partial_json": text}}

    whole = assemble(
        b"/v1/messages",
        {"type": "message_start", "message": {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "name": "f"}},
        delta('{"a"'),
        delta(":1}"),
    )
    assert whole["content"] == [{"type": "tool_use", "name": "f", "input": {"a": 1}}]
