"""The flags and variables of `vllm serve` that are not the user's to set."""

from typing import Final

from tandem.engines.flags import ADDRESS, API_KEY, METRICS, PLAIN_HTTP, Flags
from tandem.engines.vllm.history import HISTORY
from tandem.engines.vllm.owned import OWNED

FLAGS: Final = Flags(
    history=HISTORY,
    argparse=True,
    owned={
        **dict.fromkeys(("--host", "--port", "--uds"), ADDRESS),
        **dict.fromkeys(("--grpc", "--ssl-keyfile", "--ssl-certfile"), PLAIN_HTTP),
        "--api-key": API_KEY,
        "--disable-log-stats": METRICS,
        "--config": "write the file's settings as fields and args, where they can be checked",
        "--model": "use spec.model.uri",
        "--revision": "use spec.model.revision",
        "--served-model-name": "use spec.model.name",
        "--hf-token": "use spec.model.tokenSecret",
        "--max-model-len": "use spec.model.maxLength",
        "--dtype": "use spec.model.dtype",
        "--trust-remote-code": "use spec.model.trustRemoteCode",
        "--kv-cache-dtype": "use spec.kv.dtype",
        "--block-size": "use spec.kv.blockSize",
        "--enable-prefix-caching": "use spec.kv.prefixCaching",
        "--kv-transfer-config": "use spec.prefill, spec.kv.transfer and spec.kv.offload",
        "--gpu-memory-utilization": "use spec.gpu.memoryFraction",
        "--max-num-seqs": "use the pool's batching.maxSequences",
        "--max-num-batched-tokens": "use the pool's batching.maxTokens",
        "--enable-chunked-prefill": "use the pool's batching.chunkedPrefill",
        **OWNED,
    },
    owned_variables={"VLLM_API_KEY": API_KEY},
    aliases={
        "--device-memory-utilization": "--gpu-memory-utilization",
        "--disable-prefix-caching": "--enable-prefix-caching",
        "--disable-chunked-prefill": "--enable-chunked-prefill",
        "--disable-expert-parallel": "--enable-expert-parallel",
        "--disable-eplb": "--enable-eplb",
        "--disable-auto-tool-choice": "--enable-auto-tool-choice",
        "--disable-prompt-tokens-details": "--enable-prompt-tokens-details",
        "--enable-hybrid-kv-cache-manager": "--disable-hybrid-kv-cache-manager",
        "-tp": "--tensor-parallel-size",
        "-pp": "--pipeline-parallel-size",
        "-dp": "--data-parallel-size",
        "-dpl": "--data-parallel-size-local",
        "-dpa": "--data-parallel-address",
        "-dpn": "--data-parallel-rank",
        "-dpr": "--data-parallel-start-rank",
        "-ep": "--enable-expert-parallel",
        "-n": "--nnodes",
        "-r": "--node-rank",
        "-q": "--quantization",
        "-ac": "--attention-config",
        "-sc": "--speculative-config",
    },
    layout=frozenset(
        {
            "--attention-backend",
            "--attention-config",
            "--disable-hybrid-kv-cache-manager",
            "--hf-overrides",
            "--kv-cache-dtype-skip-layers",
            "--mamba-block-size",
            "--mamba-cache-dtype",
            "--mamba-ssm-cache-dtype",
            "--quantization",
            "--spec-method",
            "--spec-model",
            "--speculative-config",
        }
    ),
)
