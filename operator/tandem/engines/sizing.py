"""How an engine would spend one pool's memory: all that the fit calculation needs to know of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Batch:
    """What an engine computes at once, on GPUs of at least `memory` bytes."""

    tokens: int = 0  # a windowed layer holds these beside its window
    logit_bytes: int = 0  # for each word of the vocabulary, where sampling takes much memory
    memory: int = 0


@dataclass(frozen=True)
class Sizing:
    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    copies: int = 1  # of the whole model in one replica. Unlike data-parallel ranks they share no experts
    expert: bool = False
    context_split: int = 1  # GPUs that share one request's cache, beyond what tensor does
    fraction: float = 1.0  # of a GPU's memory
    batches: tuple[Batch, ...] = (Batch(),)  # the last that a GPU has the memory for applies

    length: int | None = None  # tokens per request. None: the model's
    longest_that_fits: bool = False  # the engine shortens the model's length to what its cache holds
    any_length: bool = False  # the engine starts with a length beyond the model's

    gguf: bool = False  # the model is one GGUF file
    overrides: Mapping[str, Any] = field(default_factory=dict)  # laid over the model's config
    dtype_bytes: int = 2  # of weights that are not quantized, and of the cache unless it has its own type
    quantized_bytes: float | None = None  # of a weight, where the engine quantizes as it loads
    quantizes_only_experts: bool = False
    offloaded: int = 0  # bytes of each GPU's weights that stay in host memory
    # Where weights go that do not fit. "unknown": a setting moves or shrinks them, by an unknown amount.
    overflow: Literal["nowhere", "host", "disk", "unknown"] = "nowhere"

    cache: int | None = None  # bytes per GPU, where the cache's size is fixed
    kv_bytes: float | None = None
    value_bytes: float | None = None  # where values have another type than keys
    conv_bytes: int | None = None  # of the two parts of a recurrent layer's state
    state_bytes: int | None = None
    state_copies: int = 1  # that a request holds at most
    frees_windows: bool = True  # False: beside full layers, windowed ones keep every token too
    reserved_requests: int = 1  # full-length requests that the cache must hold for the engine to start

    certain: bool = True  # False where the engine adapts its fraction, its cache or its length
    unknown: str | None = None  # a setting that changes the cache in a way that is not understood
