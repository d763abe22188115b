"""The flags of `vllm serve` that follow from the fields for parallelism, offload and the model's extras."""

from typing import Final

_NODES: Final = (
    "--nnodes",
    "--node-rank",
    "--master-addr",
    "--headless",
    "--data-parallel-size-local",
    "--data-parallel-address",
    "--data-parallel-rank",
    "--data-parallel-start-rank",
    "--data-parallel-hybrid-lb",
    "--data-parallel-external-lb",
    "--data-parallel-multi-port-external-lb",
)

OWNED: Final = {
    "--tensor-parallel-size": "use the pool's parallelism.tensor",
    "--pipeline-parallel-size": "use the pool's parallelism.pipeline",
    "--data-parallel-size": "use the pool's parallelism.data",
    "--enable-expert-parallel": "use the pool's parallelism.expert",
    **dict.fromkeys(_NODES, "use the pool's parallelism.nodes"),
    **dict.fromkeys(
        ("--kv-offloading-size", "--kv-offloading-backend"),
        "use spec.kv.offload, since this flag would replace the KV connector",
    ),
    "--kv-events-config": "use spec.kv.events",
    "--quantization": "use spec.model.quantization",
    "--lora-modules": "use spec.model.adapters",
    "--speculative-config": "use spec.engine.speculative",
}
