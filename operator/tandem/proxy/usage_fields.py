"""Where engines say how many tokens a request took, in a whole answer or in an event."""

import msgspec
from msgspec import Raw, Struct

_ABSENT = Raw()


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class Counts(Struct, gc=False):
    # Chat, completions and embeddings.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    total_tokens: int | None = None  # all that a reranker says
    # Responses and messages.
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Timings(Struct, gc=False):
    """llama.cpp's, which come unasked."""

    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class _Inner(Struct, gc=False):
    usage: Counts | None = None


class Answer(Struct, gc=False):
    usage: Counts | None = None
    timings: _Timings | None = None
    response: _Inner | None = None
    message: _Inner | None = None
    choices: Raw = _ABSENT
    system_fingerprint: Raw = _ABSENT


read_answer = msgspec.json.Decoder(Answer).decode
