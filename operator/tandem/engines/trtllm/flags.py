"""The flags of `trtllm-serve` that are not the user's to set, and the check of the others."""

import re
from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault
from tandem.api.service import Service
from tandem.engines.flags import ADDRESS, PLAIN_HTTP, SERVED_NAME, Flags, arg_entries
from tandem.engines.history import History

HISTORY: Final = History(title="TensorRT-LLM", package="tandem.engines.trtllm", replacements={})

_OPTIONS: Final = "use spec.engine.options"

# Flags reads each underscore as a dash, so these are written with dashes.
FLAGS: Final = Flags(
    history=HISTORY,
    owned={
        **dict.fromkeys(("--host", "--port"), ADDRESS),
        "--grpc": PLAIN_HTTP,
        **dict.fromkeys(("--extra-llm-api-options", "--set"), _OPTIONS),
        **dict.fromkeys(
            ("--server-role", "--metadata-server-config-file", "--disagg-cluster-uri"),
            "use spec.prefill: the sidecars pair the engines",
        ),
        "--backend": "remove it: for prebuilt engines set engine.type to triton",
        "--served-model-name": SERVED_NAME,
        "--revision": "use spec.model.revision",
        "--trust-remote-code": "use spec.model.trustRemoteCode",
        "--max-seq-len": "use spec.model.maxLength",
        "--kv-cache-dtype": "use spec.kv.dtype",
        "--free-gpu-memory-fraction": "use spec.gpu.memoryFraction",
        "--max-batch-size": "use the pool's batching.maxSequences",
        "--max-num-tokens": "use the pool's batching.maxTokens",
        "--enable-chunked-prefill": "use the pool's batching.chunkedPrefill",
        "--tp-size": "use the pool's parallelism.tensor",
        "--pp-size": "use the pool's parallelism.pipeline",
        "--ep-size": "use the pool's parallelism.expert",
        "--enable-attention-dp": "use the pool's parallelism.attentionData",
        **dict.fromkeys(
            ("--cp-size", "--gpus-per-node"), "remove it: the pool's parallelism counts the GPUs"
        ),
    },
    owned_variables={},
    aliases={
        "--config": "--extra-llm-api-options",
        "--hf-revision": "--revision",
        "--kv-cache-free-gpu-memory-fraction": "--free-gpu-memory-fraction",
        "--tensor-parallel-size": "--tp-size",
        "--pipeline-parallel-size": "--pp-size",
        "--moe-expert-parallel-size": "--ep-size",
        "--context-parallel-size": "--cp-size",
    },
    layout=frozenset({"--tokenizer", "--custom-tokenizer"}),
)


def flags_exist(service: Service) -> Iterator[Fault]:
    """By exact spelling: the parser takes no abbreviation, and no dash for an underscore."""
    version = service.engine_version
    if newer := HISTORY.version_fault(version):
        yield newer
    for path, word in arg_entries(service):
        flag = word.partition("=")[0]
        if not re.fullmatch(r"--?[A-Za-z][-\w]{0,100}", flag) or FLAGS.among(word, FLAGS.owned):
            continue
        if "-" in flag[2:] and HISTORY.knows(spelled := "--" + flag[2:].replace("-", "_")):
            yield Fault(path, "trtllm-serve spells this flag with underscores", f"write {spelled}")
        elif fault := HISTORY.flag_fault(path, flag, version, abbreviates=False):
            yield fault
