"""How large a model's weights are once loaded. The files give the size, and the config its parts."""

from dataclasses import dataclass
from typing import Final

from tandem.engines.sizing import Sizing
from tandem.fit.attention import HEADS, HIDDEN
from tandem.fit.config import Config, mapping

_EXPERTS: Final = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
_UNGATED: Final = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "relu2", "xielu")
_STORED_BYTES: Final = {"float32": 4, "float16": 2, "bfloat16": 2}
_MIN_UNQUANTIZED_BYTES: Final = 1.4  # of files for each estimated parameter: between 8 bits and 16


@dataclass(frozen=True)
class Weights:
    """Counts of parameters are estimates."""

    parameters: int = 1
    experts: int = 0  # the parameters of the routed ones
    embedding: int = 0
    tables: int = 0  # n-gram embeddings, which stay in host memory. Not among the parameters
    stored_bytes: int | None = None  # of a weight in a checkpoint that is not quantized
    quantized_bits: int | None = None

    def is_quantized(self, file_bytes: int | None) -> bool:
        """Not every quantizer says so in a file that is read, but its files are too small for 16 bits."""
        return bool(self.quantized_bits) or 0 < (file_bytes or 0) < _MIN_UNQUANTIZED_BYTES * self.parameters

    def loaded(self, file_bytes: int | None, sizing: Sizing) -> float:
        quantized = self.is_quantized(file_bytes)
        if file_bytes and self.tables:
            file_bytes = self._without_tables(file_bytes)
        if file_bytes and (sizing.gguf or quantized):
            return file_bytes
        parameters: float = self.parameters
        if file_bytes:
            parameters = file_bytes / (self.stored_bytes or (4 if file_bytes > 3 * self.parameters else 2))
        small = (
            self.quantized_bits / 8 if self.quantized_bits else sizing.quantized_bytes or sizing.dtype_bytes
        )
        only_experts = sizing.quantizes_only_experts and not self.quantized_bits
        share = (self.experts if only_experts else self.parameters - self.embedding) / self.parameters
        return parameters * (share * small + (1 - share) * sizing.dtype_bytes)

    def _without_tables(self, file_bytes: int) -> int:
        """A quantizer may leave the tables in 16 bits. It did if the other weights have room beside them."""
        others = 0.9 * self.parameters * (self.quantized_bits or 16) / 8
        each = 2 if file_bytes - 2 * self.tables >= others else 1
        return max(0, file_bytes - each * self.tables)


def estimate(config: Config, layers: int) -> Weights:
    hidden, heads = config.need(*HIDDEN), config.roughly(*HEADS) or 1
    tables = 2 if config.get("tie_word_embeddings") is False else 1
    embedding = config.roughly("vocab_size") * hidden * tables
    # A copy, so that these keys are not marked as read: unknown_keys must see those that no layer has used.
    plain = Config(config.stated, config.family, config.defaults)
    head_size = plain.roughly("head_dim", "kv_channels") or hidden // heads
    kv_heads = 0 if plain.get("kv_lora_rank") else plain.roughly("num_key_value_heads") or heads
    mixers, dense, sparse = _layer_counts(plain, layers)
    mixer = 3 * hidden * hidden * plain.roughly("expand") or 2 * hidden * head_size * (heads + kv_heads)
    shared, experts = _feed_forward(plain, hidden, dense, sparse)
    return Weights(
        parameters=max(1, embedding + mixers * mixer + shared + experts),
        experts=experts,
        embedding=embedding,
        tables=_tables(plain),
        stored_bytes=_STORED_BYTES.get(str(config.get("torch_dtype", "dtype"))),
        quantized_bits=_bits(scheme) if (scheme := quantization(config)).stated else None,
    )


def quantization(config: Config) -> Config:
    scheme = mapping(config.get("quantization_config", "compression_config", "quantization"))
    return Config({**scheme, **mapping(scheme.get("quantization"))})  # ModelOpt nests its settings


def _tables(config: Config) -> int:
    def entries(key: str) -> int:
        return len(config.sequence(key) or ())

    engram = config.roughly("engram_num_embeddings") * config.roughly("engram_head_dim")
    per_layer = config.roughly("ngram_vocab_size_base") * config.roughly("ple_embed_dim")
    return engram * entries("engram_layer_ids") + per_layer * entries("ple_layer_ids")


def _layer_counts(config: Config, layers: int) -> tuple[int, int, int]:
    """How many layers have attention or its like, a dense feed-forward part, and experts."""
    if config.family == "nemotron_h":  # each layer is only one of these
        listed = config.sequence("layer_types", "layers_block_type", "hybrid_override_pattern") or []
        dense, sparse = (sum(each in names for each in listed) for names in (("-", "mlp"), ("E", "moe")))
        return max(0, layers - dense - sparse), dense, sparse
    if config.roughly(*_EXPERTS) < 2:
        return layers, layers if config.get(*HEADS) else 0, 0
    step = config.roughly("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period") or 1
    sparse = max(0, layers - config.roughly("first_k_dense_replace", "num_dense_layers")) // step
    return layers, layers - sparse, sparse


def _feed_forward(config: Config, hidden: int, dense: int, sparse: int) -> tuple[int, int]:
    """The parameters that every token passes through, and those of the routed experts."""
    activation = config.get("hidden_act", "hidden_activation", "mlp_hidden_act", "activation")
    gated = (
        str(activation) not in _UNGATED if activation else config.get("intermediate_size", "ffn_hidden_size")
    )
    matrices = 3 if gated or "gemma" in config.family else 2
    width = (
        config.roughly("intermediate_size", "ffn_dim", "n_inner", "hidden_dim", "ffn_hidden_size")
        or 4 * hidden
    )
    if isinstance(blocks := config.get("block_configs"), list) and blocks:  # each layer has its own
        parts = [Config(mapping(mapping(block).get("ffn"))) for block in blocks]
        width = sum(part.roughly("ffn_mult", scale=hidden) for part in parts) * 2 // 3 // len(parts) or width
    expert_width = config.roughly("moe_intermediate_size", "expert_ffn_hidden_size") or width
    expert_input = config.roughly("moe_latent_size", "routed_expert_hidden_size") or hidden
    always = config.roughly("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
    always = always or expert_width * config.roughly("n_shared_experts", "num_shared_experts")
    experts = sparse * config.roughly(*_EXPERTS) * matrices * expert_input * expert_width
    return matrices * hidden * (dense * width + sparse * always), experts


def _bits(scheme: Config) -> int:
    groups = [mapping(group).get("weights") for group in mapping(scheme.get("config_groups")).values()]
    stated = scheme.roughly("bits", "w_bit") or min(
        (Config(mapping(group)).roughly("num_bits") for group in groups), default=0
    )
    method = f"{scheme.get('quant_method')} {scheme.get('quant_algo', 'qformat_weight')}".lower()
    return stated or (8 if "fp8" in method or scheme.get("load_in_8bit") else 4)
