"""The figures of a model that decide its memory, from a Hugging Face config.json."""

import contextlib
import math
import re
from dataclasses import dataclass
from typing import Final

from tandem.fit import attention, layer_kinds, recurrent, sparse, unknown_keys, weights
from tandem.fit.caches import Layer, Tokens
from tandem.fit.config import MAX_LAYERS, Config, Json, Unusable, mapping, merged, text_model
from tandem.fit.weights import Weights

_LAYERS: Final = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_LENGTHS: Final = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_target_positions",
)
# Most embedders, rerankers and classifiers. They read their input in one pass, and keep no cache.
ENCODER: Final = re.compile("bert|electra|mpnet|^new$|^gte$")


@dataclass(frozen=True)
class ModelShape:
    layers: tuple[Layer, ...]
    heads: int
    weights: Weights
    length: int | None  # what the engine takes if none is stated
    longest: int | None  # what any release of it accepts
    dense: bool
    vocabulary: int = 0
    kv_bytes: float | None = None  # where the checkpoint chooses the cache's type
    optional_parts: bool = False  # the checkpoint has tensors that may not be loaded, such as a draft head

    @property
    def token_caches(self) -> set[Tokens]:
        return {cache for layer in self.layers for cache in layer if isinstance(cache, Tokens)}


def shape(description: Json, overrides: Json) -> ModelShape:
    whole = merged(description, overrides)
    config = text_model(whole)
    listed = 0 if any(config.stated.get(key) for key in _LAYERS) else layer_kinds.listed_layers(config)
    config.skip(*_LAYERS)
    count = config.count("decoder_layers") or listed or config.need(*_LAYERS)
    if count > MAX_LAYERS:
        raise Unusable(f"it has more than {MAX_LAYERS} layers")
    sizes, (length, longest) = weights.estimate(config, count), _lengths(config)
    layers: list[Layer] = [()] * count
    # PaliGemma attends both ways only within its prompt.
    if whole.get("model_type") == "paligemma" or not _is_encoder(config):
        layers = _layers(config, count)
        unknown_keys.refuse(config, count)
    keys = [key for part in (whole, config.stated, config.defaults) for key, value in part.items() if value]
    return ModelShape(
        layers=tuple(layers),
        heads=config.roughly(*attention.HEADS),
        weights=sizes,
        length=length,
        longest=longest,
        dense=not any(re.search("expert|moe|ffn_config", key) for key in keys),
        vocabulary=config.roughly("vocab_size"),
        kv_bytes=_kv_bytes(weights.quantization(config)),
        optional_parts=any(re.search("nextn|mtp|vision|audio", key) for key in keys),
    )


def _is_encoder(config: Config) -> bool:
    if config.get("use_bidirectional_attention") in (True, "all") or config.get("is_causal") is False:
        return "diffusion" not in config.family
    return bool(ENCODER.search(config.family)) and not config.get("is_decoder")


def _layers(config: Config, count: int) -> list[Layer]:
    if "diffusion" in config.family:
        raise Unusable("it is a diffusion model")
    if config.family in sparse.RATIOS:
        return sparse.compressed_layers(config, count)
    if config.family == "whisper":
        config.skip("is_encoder_decoder", "encoder_layers", "encoder_attention_heads")
    if config.stated.get("use_cla") is False:
        config.skip("cla_share_factor")
    if layer_kinds.listed_layers(config):
        # A hybrid architecture describes its recurrent layers even in a model that lists none.
        with contextlib.suppress(Unusable):
            recurrent.state(config)
    layers: list[Layer] = []
    for index, kind in enumerate(layer_kinds.kinds(config, count)):
        caches = () if kind in ("recurrent", "none") else attention.caches(config, kind, index)
        layers.append((*caches, recurrent.state(config)) if kind in ("recurrent", "hybrid") else caches)
    # The last layers may read the caches of earlier ones.
    own = count - config.count("num_kv_shared_layers")
    return [layer if index < own else () for index, layer in enumerate(layers)]


def _kv_bytes(scheme: Config) -> float | None:
    stated = scheme.get("kv_cache_scheme", "kv_cache_quant_algo")
    bits = Config(mapping(stated)).roughly("num_bits")
    name = "" if isinstance(stated, dict) else str(stated).lower()
    return 1 if bits == 8 or name == "fp8" else 9 / 16 if bits == 4 or name == "nvfp4" else None


def _lengths(config: Config) -> tuple[int | None, int | None]:
    keys = [key for key in _LENGTHS if key in config.stated] or _LENGTHS
    base = config.roughly("model_max_length") or min(filter(None, map(config.roughly, keys)), default=0)
    if not base:
        return None, None
    scaling = mapping(config.get("rope_scaling", "rope_parameters"))
    rope = Config(mapping(scaling.get("full_attention")) or scaling)
    kind, factor = str(rope.get("rope_type", "type")), rope.get("factor")
    original = rope.roughly("original_max_position_embeddings")
    original = original or config.roughly("original_max_position_embeddings")
    if kind in ("su", "longrope"):
        return original or base, base
    if kind == "llama3" or not (isinstance(factor, int | float) and 1 < factor < 1e6):
        return base, base
    # Releases differ on whether YaRN's factor is already part of the stated length.
    if "yarn" in kind:
        return base, max(base, math.floor((original or base) * factor))
    scaled = base if "gemma3" in config.family else math.floor(base * factor)
    return scaled, scaled
