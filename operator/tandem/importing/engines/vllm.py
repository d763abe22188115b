"""The fields that vLLM's flags become."""

from collections.abc import Mapping
from typing import Any, Final

from tandem.importing import values
from tandem.importing.draft import Draft
from tandem.importing.engines.reader import Reader
from tandem.importing.values import Flag, Rule, count, degree, switch, text, to

_HAND_OFFS: Final = {"NixlConnector": "nixl", "MooncakeConnector": "mooncake"}


def _role_of(flag: Flag) -> str | None:
    """The side of a pair that this flag makes an engine, if any."""
    if flag.name != "--kv-transfer-config":
        return None
    roles = [each.get("kv_role") for each in _connectors(flag) if each["kv_connector"] in _HAND_OFFS]
    return None if not roles else "prefill" if roles[0] == "kv_producer" else "decode"


def _connectors(flag: Flag) -> list[dict[str, Any]]:
    config = values.mapping(flag)
    is_chain = config["kv_connector"] == "MultiConnector"
    return list(config["kv_connector_extra_config"]["connectors"]) if is_chain else [config]


def _kv_transfer(draft: Draft, _: str, flag: Flag) -> None:
    others = []
    for each in _connectors(flag):
        if each["kv_connector"] in _HAND_OFFS:
            draft.put("kv.transfer.connector", _HAND_OFFS[each.pop("kv_connector")])
            draft.put("kv.transfer.extra", each.pop("kv_connector_extra_config", None))
            draft.drop_rest(each | {"kv_role": None}, flag.name)
        else:
            others.append(each)
    draft.put("kv.connectors", others)


def _speculation(draft: Draft, _: str, flag: Flag) -> None:
    config = values.mapping(flag)
    model = config.pop("model", None)
    draft.put("engine.speculative.method", config.pop("method", "draft_model"))
    draft.put("engine.speculative.model", model and values.uri(model))
    draft.put("engine.speculative.tokens", config.pop("num_speculative_tokens", None))
    draft.put("engine.speculative.extra", config)


def _local_ranks(draft: Draft, role: str, flag: Flag) -> None:
    nodes = (draft.get(f"{role}.parallelism.data") or 1) // max(count(flag), 1)
    draft.put(f"{role}.parallelism.nodes", nodes if nodes > 1 else None)


def _runner(draft: Draft, _: str, flag: Flag) -> None:
    if text(flag) not in ("pooling", "generate", "auto"):
        raise ValueError
    if text(flag) == "pooling":
        draft.put("model.task", "embed")
        draft.note("spec.model.task is embed; write score for a reranker, or classify")


_RULES: Final[Mapping[str, Rule]] = {
    "--model": values.model,
    "--revision": to("model.revision", text),
    "--served-model-name": values.served_names,
    "--runner": _runner,
    "--max-model-len": to("model.maxLength", lambda f: "auto" if text(f) in ("-1", "auto") else count(f)),
    "--dtype": to("model.dtype", text),
    "--trust-remote-code": to("model.trustRemoteCode", switch),
    "--quantization": to("model.quantization", text),
    "--lora-modules": values.adapters,
    "--speculative-config": _speculation,
    "--kv-cache-dtype": to("kv.dtype", text),
    "--block-size": to("kv.blockSize", count),
    "--enable-prefix-caching": to("kv.prefixCaching", switch),
    "--kv-transfer-config": _kv_transfer,
    "--kv-offloading-size": to("POOL.offload.cpu", lambda flag: f"{text(flag)}Gi"),
    "--gpu-memory-utilization": to("POOL.gpu.memoryFraction", values.fraction),
    "--max-num-seqs": to("POOL.batching.maxSequences", count),
    "--max-num-batched-tokens": to("POOL.batching.maxTokens", count),
    "--enable-chunked-prefill": to("POOL.batching.chunkedPrefill", switch),
    "--tensor-parallel-size": to("POOL.parallelism.tensor", degree),
    "--pipeline-parallel-size": to("POOL.parallelism.pipeline", degree),
    "--data-parallel-size": to("POOL.parallelism.data", degree),
    "--enable-expert-parallel": to("POOL.parallelism.expert", switch),
    "--nnodes": to("POOL.parallelism.nodes", degree),
    "--data-parallel-size-local": _local_ranks,
}

READER: Final = Reader(
    "vllm",
    programs=(("vllm", "serve"), ("-m", "vllm.entrypoints.openai.api_server")),
    image="vllm",
    has_entrypoint=True,
    rules=_RULES,
    role_of=_role_of,
    host_variables=("VLLM_HOST_IP",),
)
