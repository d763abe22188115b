"""What the LLM API cannot honour, whether `trtllm-serve` or Triton runs it."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Final

from tandem.api.faults import MAX_FAULTS_PER_LIST, NOT_A_MAPPING, Fault, warning
from tandem.api.service import Service
from tandem.engines.capabilities import refused
from tandem.engines.trtllm import options
from tandem.engines.trtllm.options import Release

TITLE: Final = "TensorRT-LLM"
_LARGEST: Final = 32 << 10  # the file travels in an annotation of the pod
_DEFAULT_BATCH_TOKENS: Final = 8192

# These shape the pod or the pair, so only their fields may set them.
_FIELDS_ONLY: Final = (
    *("revision", "trust_remote_code", "tensor_parallel_size", "pipeline_parallel_size"),
    *("enable_attention_dp", "kv_cache_config.host_cache_size", "cache_transceiver_config"),
)
_OWNED: Final = {
    "model": "use spec.model.uri",
    "backend": "remove it: prebuilt engines run with engine.triton.repository set to templates",
    **dict.fromkeys(("context_parallel_size", "gpus_per_node"), "remove it: parallelism counts the GPUs"),
}
_LAYOUT: Final = (
    *("attn_backend", "model_kwargs", "speculative_config"),
    *("kv_cache_config.dtype", "kv_cache_config.tokens_per_block"),
)
_KNOWN: Final = frozenset(
    """
    allreduce_strategy attention_dp_config attn_backend batch_wait_max_tokens_ratio batch_wait_timeout_iters
    batch_wait_timeout_ms checkpoint_format cp_config cuda_graph_config custom_tokenizer
    disable_flashinfer_sampling disable_overlap_scheduler dtype enable_autotuner enable_chunked_prefill
    enable_iter_perf_stats enable_iter_req_stats enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp
    enable_lora enable_min_latency enable_sleep env_overrides fail_fast_on_attention_window_too_large
    force_dynamic_quantization garbage_collection_gen0_threshold gather_generation_logits
    guided_decoding_backend iter_stats_max_iterations kv_cache_config kv_connector_config
    layer_wise_benchmarks_config load_format lora_config max_batch_size max_beam_width max_input_len
    max_num_tokens max_seq_len max_stats_len mm_encoder_only model_kwargs moe_cluster_parallel_size moe_config
    moe_expert_parallel_size moe_tensor_parallel_size num_postprocess_workers nvfp4_gemm_config
    orchestrator_type otlp_traces_endpoint peft_cache_config perf_metrics_max_requests
    postprocess_tokenizer_dir pp_partition print_iter_log ray_placement_config ray_worker_extension_cls
    reasoning_parser request_stats_max_iterations return_perf_metrics sampler_force_async_worker sampler_type
    scheduler_config skip_tokenizer_init sparse_attention_config speculative_config stream_interval tokenizer
    tokenizer_mode tokenizer_revision torch_compile_config
    kv_cache_config.attention_dp_events_gather_period_ms kv_cache_config.copy_on_partial_reuse
    kv_cache_config.cross_kv_cache_fraction kv_cache_config.dtype kv_cache_config.enable_block_reuse
    kv_cache_config.enable_partial_reuse kv_cache_config.event_buffer_max_size
    kv_cache_config.free_gpu_memory_fraction kv_cache_config.mamba_ssm_cache_dtype
    kv_cache_config.max_attention_window kv_cache_config.max_gpu_total_bytes kv_cache_config.max_tokens
    kv_cache_config.max_util_for_resume kv_cache_config.onboard_blocks
    kv_cache_config.secondary_offload_min_priority kv_cache_config.sink_token_length
    kv_cache_config.tokens_per_block kv_cache_config.use_kv_cache_manager_v2 kv_cache_config.use_uvm
    """.split()  # noqa: SIM905
)
_BEFORE_ADA: Final = re.compile(r"\b(V100S?|T4|A(2|10G?|16|30|40|100|800|[2456]000))\b")
_POLICIES: Final = ("GUARANTEED_NO_EVICT", "MAX_UTILIZATION", "STATIC_BATCH")


def platform_faults(service: Service) -> Iterator[Fault]:
    """These hold for prebuilt engines too."""
    spec = service.spec
    rows: list[tuple[str, object, str]] = [
        ("spec.model.file", spec.model.file, "loads a whole repository or folder"),
        ("spec.model.dtype", spec.model.dtype, "takes the weights' type from the model"),
        ("spec.model.quantization", spec.model.quantization, "takes the quantization from the model"),
        ("spec.model.adapters", spec.model.adapters, "does not choose an adapter by the model's name"),
        ("spec.kv.events.enabled", spec.kv.events.enabled, "publishes no KV events over ZMQ"),
    ]
    for role in service.roles:
        shape, base = service.pool(role).parallelism, f"spec.{role}.parallelism"
        rows += [
            (service.gpu_path(role, "vendor"), service.vendor(role) != "nvidia", "needs NVIDIA's GPUs"),
            (f"{base}.nodes", shape.nodes > 1, "spans nodes only under an MPI launcher, and Tandem has none"),
            (f"{base}.data", shape.data > 1, "runs one copy a server, so replicas gives more"),
        ]
        if spec.kv.dtype == "fp8" and _BEFORE_ADA.search(product := service.gpu(role).product or ""):
            rows.append(("spec.kv.dtype", True, f"has fp8 only from Ada on, and {product} is older"))
        if offload := service.offload(role):
            keys = offload.model_dump(by_alias=True, exclude_defaults=True, exclude={"cpu"})
            rows += [(service.offload_path(role, key), True, "has one tier, sized by cpu") for key in keys]
            if spec.kv.prefix_caching is False:
                reason = "offloads only reusable blocks, and kv.prefixCaching is false"
                rows.append((service.offload_path(role, "cpu"), True, reason))
    yield from refused(TITLE, rows)


def faults(service: Service, release: Release, owned: Mapping[str, str], more: str = "") -> Iterator[Fault]:
    """`owned` are the server's own keys, with what to do instead. `more` is a key that only it reads."""
    yield from _choices(service)
    yield from _speculation_settings(service, release)
    yield from _batches(service)
    yield from islice(_keys(service, release, {**_OWNED, **owned}, more), MAX_FAULTS_PER_LIST)
    yield from _values(service)


def _choices(service: Service) -> Iterator[Fault]:
    kv = service.spec.kv
    for path, value, known in (
        ("spec.kv.dtype", kv.dtype, ("auto", "fp8", "nvfp4")),
        ("spec.engine.structuredOutput", service.spec.engine.structured_output, ("xgrammar", "llguidance")),
    ):
        if value and value not in known:
            yield Fault(path, f"{TITLE} does not have {value}", f"use one of {', '.join(known)}")
    if kv.block_size and (kv.block_size == 1 or kv.block_size & (kv.block_size - 1)):
        yield Fault("spec.kv.blockSize", f"{TITLE} needs a power of two", "write, say, 32 or 64")


def _speculation_settings(service: Service, release: Release) -> Iterator[Fault]:
    speculative, base = service.spec.engine.speculative, "spec.engine.speculative"
    if speculative is None:
        return
    draft = speculative.model if speculative.method in options.METHODS else None
    if draft and service.locate(draft).hub and release < (1, 3):
        reason = f"{TITLE} before 1.3 is not known to download a draft model"
        yield Fault(f"{base}.model", reason, "put it on a claim, and write pvc://claim/path")
    for key in sorted(speculative.extra.keys() & {"decoding_type", "max_draft_len"}):
        yield Fault(f"{base}.extra.{key}", "is derived from a field", "use method and tokens")


def _batches(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        pool, base = service.pool(role), f"spec.{role}"
        shape, tokens, length = pool.parallelism, pool.batching.max_tokens, service.spec.model.length
        if 1 < shape.attention_data < shape.tensor:
            reason = f"{TITLE} makes each of the tensor GPUs a group, or none"
            yield Fault(f"{base}.parallelism.attentionData", reason, f"write {shape.tensor}, or remove it")
        if shape.expert and shape.tensor == 1:
            reason = f"{TITLE} spreads experts over the tensor GPUs, and there is one"
            yield Fault(f"{base}.parallelism.expert", reason, "raise tensor, or remove the field")
        stated = options.stated(service, role)
        chunked = pool.batching.chunked_prefill or stated.get("enable_chunked_prefill")
        computes_prompts = role == "prefill" or not service.transfer
        if not tokens and computes_prompts and "max_num_tokens" not in stated:
            tokens = _DEFAULT_BATCH_TOKENS
        if tokens and length and tokens < length and not chunked:
            reason = f"{TITLE} refuses prompts above {tokens} tokens, although model.maxLength is {length}"
            yield warning(f"{base}.batching.maxTokens", reason, "set batching.chunkedPrefill to true")


def _keys(service: Service, release: Release, owned: Mapping[str, str], more: str) -> Iterator[Fault]:
    for role in service.roles:
        fields = options.derived(service, role, release)
        for base, values in service.option_sets():
            if base not in ("spec.engine.options", f"spec.{role}.options"):
                continue
            for key in options.keys(values):
                path, (value, field) = f"{base}.{key}", fields.get(key, (None, ""))
                if key in owned:
                    yield Fault(path, "may not be set in options", owned[key])
                elif key in _FIELDS_ONLY or value is not None:
                    yield Fault(path, "is derived from a field", f"use {field}")
                elif key in _LAYOUT and base != "spec.engine.options":
                    reason = "changes the KV layout, which all pools must share"
                    yield Fault(path, reason, "move it to spec.engine.options")
                elif release < (1, 3) and key != more and key.rpartition(".")[0] in ("", "kv_cache_config"):
                    yield from _unknown(path, key)


def _unknown(path: str, key: str) -> Iterator[Fault]:
    if key not in _KNOWN:
        close = difflib.get_close_matches(key[:100], sorted(_KNOWN), n=1, cutoff=0.8)
        fix = f"did you mean {close[0]}?" if close else "the engine will not start unless it knows the key"
        yield warning(path, f"is not an option that Tandem knows {TITLE} to have", fix)


def _values(service: Service) -> Iterator[Fault]:
    for base, values in service.option_sets():
        if len(json.dumps(values)) > _LARGEST:
            yield Fault(base, f"is larger than {_LARGEST >> 10}Ki", "shorten it")
        for key in ("kv_cache_config", "scheduler_config"):
            if not isinstance(values.get(key, {}), dict):
                yield Fault(f"{base}.{key}", *NOT_A_MAPPING)
        scheduler = values.get("scheduler_config")
        policy = scheduler.get("capacity_scheduler_policy") if isinstance(scheduler, dict) else None
        if policy is not None and policy not in _POLICIES:
            path = f"{base}.scheduler_config.capacity_scheduler_policy"
            yield Fault(path, "is not a policy", f"use one of {', '.join(_POLICIES)}")
