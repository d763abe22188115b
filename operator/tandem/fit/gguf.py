"""The figures of a model that decide its memory, from a GGUF file's metadata, as llama.cpp reads them."""

from typing import Final

from tandem.fit import unknown_keys
from tandem.fit.caches import Layer, State, Tokens
from tandem.fit.config import MAX_LAYERS, Config, Json, Unusable
from tandem.fit.model import ENCODER, ModelShape
from tandem.fit.weights import Weights

_WINDOW: Final = "attention.sliding_window"
_PATTERN: Final = "attention.sliding_window_pattern"  # a flag for each layer, or the period of full ones
_GATED_DELTA_NET: Final = {
    "full_attention_interval": 4,
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 4096,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
}
_FULL_FIRST: Final = ("cohere2moe", "laguna", "smallthinker")  # in each period; in the others it is last
_DEFAULTS: Final[dict[str, Json]] = {
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _GATED_DELTA_NET),
    **{family: {_PATTERN: 4} for family in ("afmoe", "cohere2", "olmo2", "exaone-moe", "exaone4")},
    **{family: {_PATTERN: 4} for family in ("limite", "mellum", "muse-glimmer", *_FULL_FIRST)},
    "gemma2": {_PATTERN: 2, _WINDOW: 4096},
    "gemma3": {_PATTERN: 6},
    "gemma3n": {_PATTERN: 5},
    "gpt-oss": {_PATTERN: 2},
    "llama4": {_PATTERN: 4, _WINDOW: 8192},
    "plamo3": {_PATTERN: 8},
}
_IGNORE_THE_WINDOW: Final = ("llama", "mistral3", "phi3", "phimoe", "qwen2", "qwen3", "starcoder2")
_DIFFUSION: Final = ("dream", "llada", "llada-moe", "rnd1")
_ONLY_RECURRENT: Final = ("mamba", "mamba2", "rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7")


def shape(metadata: Json) -> ModelShape:
    family = str(metadata.get("general.architecture"))
    own = {
        key.removeprefix(f"{family}."): value
        for key, value in metadata.items()
        if key.startswith(f"{family}.")
    }
    config = Config(own, family, _DEFAULTS.get(family, {}))
    count = config.need("block_count")
    if count > MAX_LAYERS:
        raise Unusable(f"it has more than {MAX_LAYERS} layers")
    if family in _DIFFUSION:
        raise Unusable("it is a diffusion model")
    layers: list[Layer] = [()] * count
    if not (ENCODER.search(family) or family.startswith(("gemma-embedding", "t5encoder"))):
        # The last layers may be a draft head, or read the caches of earlier ones.
        cached = max(
            0, count - config.count("nextn_predict_layers") - config.count("attention.shared_kv_layers")
        )
        layers[:cached] = [_layer(config.at(index), index) for index in range(cached)]
        unknown_keys.refuse(config, count)
    length = config.count("context_length") or None
    # llama.cpp divides a model by layers or rows, so its heads need not divide.
    return ModelShape(tuple(layers), 0, Weights(), length, length, dense=not config.count("expert_count"))


def _layer(config: Config, index: int) -> Layer:
    heads, width = config.count("attention.head_count"), config.count("feed_forward_length")
    kv_heads = config.count("attention.head_count_kv") if config.get("attention.head_count_kv") else heads
    if config.family == "falcon-h1":
        return _attention(config, kv_heads, index), _state(config)
    period = config.count("full_attention_interval")
    is_recurrent = period and (index + 1) % period
    if config.get("attention.recurrent_layers"):
        is_recurrent = config.count("attention.recurrent_layers")
    if kv_heads and config.family not in _ONLY_RECURRENT and not is_recurrent:
        return _attention(config, kv_heads, index), *_indexer(config, index)
    # Nemotron's layers may be only a feed-forward part.
    if config.family == "deci" or (config.family.startswith("nemotron_h") and width):
        return ()
    return (_state(config),)


def _attention(config: Config, kv_heads: int, index: int) -> Tokens:
    usual = config.need("embedding_length") // config.need("attention.head_count")
    key, value = (config.count(f"attention.{part}_length") or usual for part in ("key", "value"))
    config.skip("attention.kv_lora_rank", "attention.value_length_mla")
    if config.count("attention.key_length_mla"):  # older files lack this, and their cache is expanded
        return Tokens(kv_heads, key)
    short_key, short_value = (config.count(f"attention.{part}_length_swa") for part in ("key", "value"))
    if window := _window(config, index):
        return Tokens(kv_heads, short_key or key, short_value or value, window)
    return Tokens(kv_heads, key, value)


def _indexer(config: Config, index: int) -> Layer:
    """Sparse attention keeps one more key for each token, to choose tokens by."""
    if config.family not in ("deepseek32", "glm-dsa"):
        return ()
    config.skip("attention.indexer.head_count", "attention.indexer.top_k")
    size, types = config.count("attention.indexer.key_length"), "attention.indexer.types"
    return (Tokens(1, size),) if size and (config.get(types) is None or config.count(types)) else ()


def _window(config: Config, index: int) -> int:
    window, pattern = config.count(_WINDOW), config.count(_PATTERN)
    if not window or config.family in _IGNORE_THE_WINDOW:
        return 0
    if isinstance(config.get(_PATTERN), list):
        return window if pattern else 0
    if _PATTERN not in config.defaults:
        raise Unusable(f"it has an {_WINDOW}, and does not say in which layers")
    return window if not pattern or (index + (config.family not in _FULL_FIRST)) % pattern else 0


def _state(config: Config) -> State:
    if size := config.count("wkv.head_size"):
        config.skip(
            *(key for key in config.stated if key.startswith("attention.") and key.endswith("_lora_rank"))
        )
        hidden = config.need("embedding_length")
        return State((config.count("token_shift_count") or 2) * hidden, hidden * size)
    if kernel := config.count("shortconv.l_cache"):
        return State((kernel - 1) * config.need("embedding_length"))
    past = config.need("ssm.conv_kernel") - 1
    if size := config.count("kda.head_dim"):
        inner = config.need("attention.head_count") * size
        return State(past * 3 * inner, inner * size)
    inner, size = config.need("ssm.inner_size"), config.need("ssm.state_size")
    return State(past * (inner + 2 * config.count("ssm.group_count") * size), inner * size)
