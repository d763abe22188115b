"""What took the place of the flags and variables that vLLM has dropped. history.txt says when."""

from typing import Final

from tandem.engines.history import History

_SPECULATION: Final = (
    "--speculative-model",
    "--speculative-model-quantization",
    "--speculative-draft-tensor-parallel-size",
    "--speculative-max-model-len",
    "--num-speculative-tokens",
    "--ngram-prompt-lookup-max",
    "--ngram-prompt-lookup-min",
)
_GUIDED: Final = (
    "--guided-decoding-backend",
    "--guided-decoding-disable-additional-properties",
    "--guided-decoding-disable-any-whitespace",
    "--guided-decoding-disable-fallback",
)
_EPLB: Final = (
    "--eplb-log-balancedness",
    "--eplb-step-interval",
    "--eplb-window-size",
    "--num-redundant-experts",
)

HISTORY: Final = History(
    title="vLLM",
    package="tandem.engines.vllm",
    replacements={
        **dict.fromkeys(_SPECULATION, "use spec.engine.speculative, which sets --speculative-config"),
        **dict.fromkeys(_GUIDED, "use spec.engine.structuredOutput, which sets --structured-outputs-config"),
        **dict.fromkeys(_EPLB, "use --eplb-config"),
        **dict.fromkeys(
            ("--num-scheduler-steps", "--multi-step-stream-outputs"),
            "remove it: multi-step scheduling is gone, and the nearest is --async-scheduling",
        ),
        **dict.fromkeys(
            ("--worker-use-ray", "--engine-use-ray"),
            "remove it: the pool's parallelism needs no Ray (the flag became --distributed-executor-backend)",
        ),
        **dict.fromkeys(("--rope-scaling", "--rope-theta"), "use --hf-overrides"),
        **dict.fromkeys(
            ("--max-num-partial-prefills", "--max-long-partial-prefills"),
            "use --long-prefill-token-threshold",
        ),
        "--use-v2-block-manager": "remove it: there is only one block manager",
        "--swap-space": "remove it: spec.kv.offload.cpu keeps KV blocks in host memory",
        "--disable-log-requests": "remove it: requests are logged only with --enable-log-requests",
        "--device": "remove it: spec.gpu.vendor chooses the device",
        "--enable-reasoning": "remove it: --reasoning-parser is enough",
        "--task": "use spec.model.task, which sets --runner",
        "--cuda-graph-sizes": "use --cudagraph-capture-sizes",
        "--override-pooler-config": "use --pooler-config",
        "--disable-mm-preprocessor-cache": "use --mm-processor-cache-gb 0",
        "--enable-multimodal-encoder-data-parallel": "use --mm-encoder-tp-mode data",
        "VLLM_USE_V1": "remove it: there is only the V1 engine",
        "VLLM_ATTENTION_BACKEND": "put --attention-backend in spec.engine.args",
        "VLLM_ALL2ALL_BACKEND": "put --all2all-backend in args",
        "VLLM_TORCH_PROFILER_DIR": "put --profiler-config in args",
        "VLLM_MM_INPUT_CACHE_GIB": "put --mm-processor-cache-gb in args",
        "VLLM_NIXL_ABORT_REQUEST_TIMEOUT": "use spec.kv.transfer.lease",
    },
)
