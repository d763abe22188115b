"""What the two calls of a hand-off say to vLLM, with each of its connectors."""

import os
import re
from typing import Annotated

import msgspec
from msgspec import Raw

from tandem.engines.fields import (
    FALSE,
    NULL,
    NULL_OR_FALSE,
    NULL_OR_ONE,
    ONE,
    TRUE,
    Fields,
    has_one_prompt,
    has_only,
    raw,
    without,
)  # fmt: skip
from tandem.engines.handoffs import NamedTransfer, TwoStep

RANK_HEADER = b"x-data-parallel-rank"

_PARAMETERS = "kv_transfer_params"
_ASK_FOR_BLOCKS = Raw(
    b'{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,"remote_block_ids":null,'
    b'"remote_host":null,"remote_port":null}'
)
_TOKEN_LIMIT = {
    b"/v1/completions": "max_tokens",
    b"/v1/chat/completions": "max_tokens",
    b"/v1/messages": "max_tokens",
    b"/v1/responses": "max_output_tokens",
}
_NOT_FOR_ONE_TOKEN = ("stream_options", "min_tokens", "max_completion_tokens", "return_token_ids")
# Prefill hands over one sequence, and none of the prompt's log probabilities or of a stored conversation.
_CARRIED_ONLY_AS = {
    "n": NULL_OR_ONE,
    "best_of": NULL_OR_ONE,
    "use_beam_search": NULL_OR_FALSE,
    "prompt_logprobs": NULL,
    "echo": NULL_OR_FALSE,
    "background": NULL_OR_FALSE,
    "previous_response_id": NULL,
    "prompt_embeds": NULL,
}
_ENDED_AT_ITS_LIMIT = re.compile(rb'"stop_reason": ?"max_tokens"')


class _PrefillAnswer(msgspec.Struct):
    kv_transfer_params: Raw = Raw()


class _PrefillRequest(msgspec.Struct):
    do_remote_decode: bool = False


class _NamedRequest(msgspec.Struct):
    transfer_id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]


class _Registered(msgspec.Struct):
    engine_id: str


_read_named_request = msgspec.json.Decoder(_NamedRequest).decode
_read_prefill_answer = msgspec.json.Decoder(_PrefillAnswer).decode
_read_prefill_request = msgspec.json.Decoder(_PrefillRequest).decode


class _ByTransferParams(TwoStep):
    def carries(self, path: bytes, fields: Fields) -> bool:
        plain = _CARRIED_ONLY_AS.keys().isdisjoint(fields) or has_only(fields, _CARRIED_ONLY_AS)
        return plain and path in _TOKEN_LIMIT and has_one_prompt(fields)

    def for_decode(self, path: bytes, fields: Fields, parameters: Raw) -> Fields:
        return {**fields, _PARAMETERS: parameters}

    def for_release(self, path: bytes, fields: Fields, parameters: Raw) -> Fields:
        short = {**fields, "stream": FALSE, _TOKEN_LIMIT[path]: ONE, _PARAMETERS: parameters}
        for name in _NOT_FOR_ONE_TOKEN:
            short.pop(name, None)
        if path == b"/v1/responses":  # nobody learns this answer's id, and vLLM never forgets one
            short["store"] = FALSE
        return short

    def proof(self, tokens: list[int]) -> tuple[bytes, Fields]:
        return b"/v1/completions", {"prompt": raw(tokens), "max_tokens": ONE, "ignore_eos": TRUE}


class Nixl(_ByTransferParams):
    """Also the protocol of vllm-ascend's Mooncake connector."""

    def for_prefill(self, path: bytes, fields: Fields) -> Fields:
        return self.for_release(path, fields, _ASK_FOR_BLOCKS)

    def at_prefill(self, fields: Fields, host: str) -> Fields:
        try:
            asks = _PARAMETERS in fields and _read_prefill_request(fields[_PARAMETERS]).do_remote_decode
        except msgspec.ValidationError:
            asks = False
        return {_PARAMETERS: _ASK_FOR_BLOCKS} if asks else {}

    def parameters(self, answer: bytes) -> Raw | None:
        try:
            parameters = _read_prefill_answer(answer).kv_transfer_params
        except (ValueError, msgspec.MsgspecError):
            return None
        return parameters if len(parameters) > len(b"null") else None

    def cached_on_prefill(self, answer: bytes) -> int | None:
        # Where the parameters carry the count, decode reports it by itself.
        return None if b'"remote_prefill_cached_tokens"' in answer else super().cached_on_prefill(answer)


class Mooncake(_ByTransferParams, NamedTransfer):
    """vLLM's own MooncakeConnector. Its prefill holds only the blocks of a request that ends at its limit."""

    registry_path = b"/query"
    rank_header = RANK_HEADER

    def __init__(self, port: int) -> None:
        self.port = port

    def for_prefill(self, path: bytes, fields: Fields) -> Fields:
        short = self.for_release(path, fields, _ask_to_send(os.urandom(16).hex()))
        return without(short, ["stop_token_ids"]) | {"ignore_eos": TRUE}

    def holds_blocks(self, path: bytes, answer: bytes) -> bool:
        # That route knows no ignore_eos.
        return path != b"/v1/messages" or bool(_ENDED_AT_ITS_LIMIT.search(answer))

    def at_prefill(self, fields: Fields, host: str) -> Fields:
        try:
            return {_PARAMETERS: _ask_to_send(_read_named_request(fields[_PARAMETERS]).transfer_id)}
        except (KeyError, msgspec.ValidationError):
            return {}

    def engine_ids(self, page: bytes) -> dict[int, str]:
        try:
            ranks = msgspec.json.decode(page, type=dict[int, _Registered])
        except (ValueError, msgspec.MsgspecError):
            return {}
        return {rank: each.engine_id for rank, each in ranks.items()}

    def parameters_for(self, sent: Fields, registry: str, engine_id: str) -> Raw:
        return raw(
            {
                "do_remote_decode": False,
                "do_remote_prefill": True,
                "remote_bootstrap_addr": f"http://{registry}",
                "remote_engine_id": engine_id,
                "transfer_id": _read_named_request(sent[_PARAMETERS]).transfer_id,
            }
        )


def _ask_to_send(transfer_id: str) -> Raw:
    return raw({"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": transfer_id})
