"""How vLLM spends a pool's memory."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any, Final

from tandem.api.names import Role
from tandem.api.service import Service
from tandem.engines.sizing import Batch, Sizing
from tandem.engines.vllm.flags import FLAGS, prefix_caching
from tandem.engines.vllm.launch import launch
from tandem.engines.vllm.release import release

# Bytes per weight, for the methods that quantize a checkpoint as it loads. The rest need a quantized one.
_AT_LOAD: Final = {
    **dict.fromkeys(("fp8", "ptpc_fp8", "mxfp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel"), 1),
    **dict.fromkeys(("bitsandbytes", "mxfp4"), 0.5),
}
_EXPERTS_AT_LOAD: Final = {"experts_int8": 1, "int8_per_channel_weight_only": 1, "nvfp4_per_token": 0.5}
_KV_BYTES: Final = {
    "float16": 2,
    "fp8": 1,
    "int8": 1,
    "nvfp4": 9 / 16,
    "int4": 0.5,
    "4bit": 0.5,
    "3bit": 3 / 8,
}
_STATE_BYTES: Final = {"float32": 4, "float16": 2, "bfloat16": 2}
_MOVE_WEIGHTS: Final = ("--offload-config", "--offload-group-size", "--quantization-config", "--load-format")
_RESIZE_THE_CACHE: Final = ("--num-gpu-blocks-override", "--prefill-context-parallel-size")
# By a GPU's memory in GiB: the tokens and the sequences of a batch, unless they are stated.
_BATCHES: Final = ((0, 2048, 256), (70, 8192, 1024), (160, 16384, 1024))
# Older samplers sort every sequence's logits, and the start-up's profile sets that memory aside.
_SORTED_LOGIT_BYTES: Final = 38


def sizing(service: Service, role: Role) -> Sizing:
    model, shape, words = service.spec.model, service.pool(role).parallelism, launch(service, role).args
    env = {entry.name: entry.value for entry in service.env(role)}
    overrides, understood = _overrides(words)
    kv_dtype = service.spec.kv.dtype if service.spec.kv.dtype != "auto" else None
    kv_bytes, value_bytes = _kv_bytes(kv_dtype or "")
    cache = _number(FLAGS.value(words, "--kv-cache-memory-bytes"))
    on_cpu = service.vendor(role) == "none"
    if on_cpu and "VLLM_CPU_KVCACHE_SPACE" in env:
        cache = _number(env["VLLM_CPU_KVCACHE_SPACE"]) * (1 << 30)
    usual = 1.0 if release(service) >= (0, 35) else 0.92 if release(service) >= (0, 20) else 0.9

    def is_on(name: str) -> bool:
        return env.get(name, "0").lower() not in ("0", "false")

    def has(flags: Sequence[str]) -> bool:
        return any(FLAGS.value(words, flag) not in (None, "auto", "safetensors") for flag in flags)

    unknown = {
        "kv.dtype": kv_dtype and not kv_bytes,
        "a model whose config comes from --hf-config-path": has(["--hf-config-path"]),
        "a latent cache with VLLM_MLA_DISABLE": is_on("VLLM_MLA_DISABLE"),
    }
    return Sizing(
        tensor=shape.tensor,
        pipeline=shape.pipeline,
        data=shape.data,
        expert=shape.expert,
        context_split=max(1, int(_number(FLAGS.value(words, "--decode-context-parallel-size")))),
        fraction=1.0 if on_cpu or cache else service.gpu(role).memory_fraction or usual,
        batches=_batches(service, role),
        length=model.length,
        longest_that_fits=model.max_length == "auto",
        any_length=not understood or is_on("VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
        overrides=overrides,
        dtype_bytes=4 if model.dtype in ("float32", "float") else 2,  # auto halves a float32 checkpoint
        quantized_bytes=(_AT_LOAD | _EXPERTS_AT_LOAD).get(model.quantization or ""),
        quantizes_only_experts=model.quantization in _EXPERTS_AT_LOAD,
        offloaded=int(_number(FLAGS.value(words, "--cpu-offload-gb")) * (1 << 30)),
        overflow="unknown" if has(_MOVE_WEIGHTS) or not understood else "nowhere",
        cache=int(cache) or None,
        kv_bytes=kv_bytes,
        value_bytes=value_bytes,
        conv_bytes=_STATE_BYTES.get(FLAGS.value(words, "--mamba-cache-dtype") or ""),
        state_bytes=_STATE_BYTES.get(FLAGS.value(words, "--mamba-ssm-cache-dtype") or ""),
        state_copies=1 if prefix_caching(service, role) is False else 2,
        frees_windows=_frees_windows(service, words),
        certain=not has(_RESIZE_THE_CACHE),
        unknown=next((what for what, applies in unknown.items() if applies), None),
    )


def _batches(service: Service, role: Role) -> tuple[Batch, ...]:
    stated, stages = service.pool(role).batching, service.pool(role).parallelism.pipeline
    in_flight = stages + 1 if release(service) >= (0, 33) else 1
    sorts = (
        release(service) < (0, 17) and service.vendor(role) != "none" and not service.spec.model.is_pooling
    )
    has_tiers = release(service) >= (0, 8) and service.vendor(role) != "none"
    return tuple(
        Batch(
            tokens=(stated.max_tokens or tokens) * in_flight,
            logit_bytes=(stated.max_sequences or sequences) * _SORTED_LOGIT_BYTES if sorts else 0,
            memory=gib << 30,
        )
        for gib, tokens, sequences in (_BATCHES if has_tiers else _BATCHES[:1])
    )


def _frees_windows(service: Service, words: Sequence[str]) -> bool:
    """Only its hybrid KV cache manager does, which it turns off for a connector that cannot work with it."""
    if "LMCacheConnectorV1" in (FLAGS.value(words, "--kv-transfer-config") or ""):
        return False
    return release(service) >= (0, 9, 1) and FLAGS.value(words, "--disable-hybrid-kv-cache-manager") is None


def _kv_bytes(dtype: str) -> tuple[float | None, float | None]:
    """Of a key's number, and of a value's where that differs."""
    if bits := re.search("_k([1-8])v([1-8])", dtype):
        return int(bits[1]) / 8, int(bits[2]) / 8
    return next((size for part, size in _KV_BYTES.items() if part in dtype), None), None


def _number(text: str | None) -> float:
    """As vLLM reads sizes: 1k is 1000, and 1K is 1024. 0 for anything else."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)([kmgtKMGT]?)", text or "")
    if match is None:
        return 0
    power = " kmgt".index(match[2].lower() or " ")
    return float(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)


def _overrides(words: Sequence[str]) -> tuple[dict[str, Any], bool]:
    """What args lay over config.json, and whether all of that was understood."""
    overrides: dict[str, Any] = {}
    understood = not any((FLAGS.name(word) or "").startswith("--hf-overrides.") for word in words)
    for flag, key in (("--hf-overrides", None), ("--rope-scaling", "rope_scaling")):
        if (text := FLAGS.value(words, flag)) is None:
            continue
        value = None
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text)
        if isinstance(value, dict):
            overrides |= {key: value} if key else value
        else:
            understood = False
    return overrides, understood
