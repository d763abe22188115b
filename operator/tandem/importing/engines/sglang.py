"""The fields that SGLang's flags become."""

from collections.abc import Mapping
from typing import Final

from tandem.api import names
from tandem.importing import values
from tandem.importing.draft import Draft
from tandem.importing.engines.reader import Reader
from tandem.importing.values import Flag, Rule, count, degree, switch, text, to


def _role_of(flag: Flag) -> str | None:
    return text(flag) if flag.name == "--disaggregation-mode" and text(flag) in names.ROLES else None


def _chunks(draft: Draft, role: str, flag: Flag) -> None:
    if text(flag) == "-1":
        draft.put(f"{role}.batching.chunkedPrefill", value=False)
    else:
        draft.put(f"{role}.batching.maxTokens", count(flag))


def _attention_groups(draft: Draft, role: str, _: Flag) -> None:
    """With this switch, --dp-size counts groups inside the tensor group, and not copies of the model."""
    parallelism = draft.get(f"{role}.parallelism") or {}
    draft.put(f"{role}.parallelism.attentionData", parallelism.pop("data", None))


_RULES: Final[Mapping[str, Rule]] = {
    "--model-path": values.model,
    "--revision": to("model.revision", text),
    "--served-model-name": values.served_names,
    "--is-embedding": to("model.task", lambda _: "embed"),
    "--context-length": to("model.maxLength", count),
    "--dtype": to("model.dtype", text),
    "--quantization": to("model.quantization", text),
    "--trust-remote-code": to("model.trustRemoteCode", switch),
    "--lora-paths": values.adapters,
    "--grammar-backend": to("engine.structuredOutput", text),
    "--kv-cache-dtype": to("kv.dtype", text),
    "--page-size": to("kv.blockSize", count),
    "--disable-radix-cache": to("kv.prefixCaching", lambda _: False),
    "--disaggregation-mode": lambda *_: None,  # it has chosen the pool
    "--disaggregation-transfer-backend": to("kv.transfer.connector", text),
    "--mem-fraction-static": to("POOL.gpu.memoryFraction", values.fraction),
    "--max-running-requests": to("POOL.batching.maxSequences", count),
    "--max-queued-requests": to("POOL.batching.maxQueue", count),
    "--chunked-prefill-size": _chunks,
    "--tp-size": to("POOL.parallelism.tensor", degree),
    "--pp-size": to("POOL.parallelism.pipeline", degree),
    "--dp-size": to("POOL.parallelism.data", degree),
    "--attn-dp-size": to("POOL.parallelism.attentionData", degree),
    "--enable-dp-attention": _attention_groups,
    "--nnodes": to("POOL.parallelism.nodes", degree),
}

READER: Final = Reader(
    "sglang",
    programs=(("sglang", "serve"), ("-m", "sglang.launch_server")),
    image="sglang",
    has_entrypoint=False,
    rules=_RULES,
    role_of=_role_of,
)
