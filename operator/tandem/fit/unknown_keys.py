"""Declines a model whose description has a key that was not read, and that may shape its cache.

New architectures bring new keys, so these are judged by the words in their names. A false alarm only
leaves the fit unchecked, but a miss gives a wrong answer, so `_SUSPECT_WORDS` is broad.
"""

import re
from typing import Any, Final

from tandem.fit.config import Config, Unusable

_OF_THE_CACHE: Final = re.compile("kv|cache|key_value")  # nothing in _HARMLESS_WORDS excuses these
_SUSPECT_WORDS: Final = re.compile(
    r"attn|attention|heads?|query|keys?|values?|layers?|blocks?|window\w*|swa|rswa|slid\w+|local|global|chunk\w*"
    r"|latent|mla|lora|compress\w*|index\w*|spars\w+|dsa|nsa|sinks?|shar\w+|reuse\w*|cla|yoco|cross|encoder"
    r"|mamba\w*|ssm|s?conv\w*|linear|lightning|delta\w*|gdn|kda|rwkv|lru|states?|recur\w+|hybrid|memory|mem"
    r"|loops?|ut|repeats?|pattern|interval|period|evict\w*|retention|mixer|diffusion|canvas|engram"
)
_HARMLESS_WORDS: Final = re.compile(
    # Arithmetic and training
    r"\w*drop\w*|bias|eps|epsilon|\w*norm|ln|act|activation|softcap\w*|softmax|multipliers?|scal(e|ing|ar)"
    r"|rope|rotary|theta|alibi|temperature|gat(e|ed|ing)|init\w*|alpha|beta|clamp|clip|bound|fp32|upcast"
    r"|implementation|impl|flash|kernels|loss|output|tokens?|lm"
    # Parts of the model that keep no cache, or that are loaded only for speculation
    r"|moe|experts?|router|mlp|ffn?|swiglu|dense|intermediate|mtp|nextn|classifier"
    r"|vision|visual|vit|image|img|video|audio|speech|mm|projector|deepstack"
)
_HARMLESS: Final = re.compile(
    r"use_cache|cache_implementation|_?name_or_path|keys_to_ignore\w*|(use_)?qkv_\w+|\w+_qkv(_\w+)?"
    r"|[qo]_lora_rank|qk_(nope_|rope_)?head_dim|index_n_heads|index_topk|ignore_index|kv_a_layernorm"
    r"|mla_(use|scale)_\w+|(swa_num|num_sliding)_attention_heads|num_attention_heads_per_layer|num_heads"
    r"|\w+_per_layer_input|num_hash_layers|(mamba_)?chunk_size\w*|mamba_dt_rank|use_mambapy|learnable_sink"
    r"|linear_(a_log|dt|allow)_\w+|block_(dim|multiple_of|size)|parallel_(attn|block)|use_mem_eff_path"
    r"|layer_switch|order_of_interleaved_layers|attention_method|attention_hidden_size|hybrid_layer_ids"
    r"|num_mem_blocks|use_shared_attention_adapter|attn_res_block_size|no_kda_lora|use_kda_lora"
    r"|decoder_sparse_step|for_llm_compressor|nope_layer_interval|embd_layer|head_dtype|use_logn_attn"
    r"|transformers\.js_config"  # only that library reads it
    r"|attention\.causal|ssm\.(time_step_rank|dt_b_c_rms)|attention\.q_lora_rank"
)
# Keys that choose among cached tokens, or that describe weights, in one architecture.
_HARMLESS_IN: Final = {
    "deepseek_v41": "(engram|dspark|candidate)_.+|index_source_layer_ids",
    "glm5_next": "index_kpool_.+",
    "inkling_model": "use_sconv|shared_expert_sink|(swa_)?v_head_dim",
    "qwen4_exp": "ple_.+|heads_per_ngram|number_of_conv_states|indexer_(budget|n_heads)",
    "gemma": "use_bidirectional_attention",
    "gemma2": "use_bidirectional_attention",
    "step3": "share_q_dim",
}


def refuse(config: Config, layers: int) -> None:
    suspects = (key for key, value in config.unread() if may_shape_the_cache(key, value, layers))
    keys = [key[:60] for key in suspects if not re.fullmatch(_HARMLESS_IN.get(config.family, ""), key)]
    if keys:
        more = f" and {len(keys) - 3} more keys" if len(keys) > 3 else ""
        raise Unusable(f"Tandem does not know what {', '.join(keys[:3])}{more} would do to its cache")


def may_shape_the_cache(path: str, value: Any, layers: int) -> bool:
    name = path.rpartition(".")[2].lower()
    if not value or _HARMLESS.fullmatch(name) or _HARMLESS.fullmatch(path):
        return False
    if _OF_THE_CACHE.search(name):
        return True
    if any(map(_HARMLESS_WORDS.fullmatch, name.split("_"))):
        return False
    by_layer = isinstance(value, list) and len(value) == layers > 2
    inside = isinstance(value, dict) and any(map(_OF_THE_CACHE.search, value))
    return by_layer or inside or any(map(_SUSPECT_WORDS.fullmatch, re.split("[_.]", path.lower())))
