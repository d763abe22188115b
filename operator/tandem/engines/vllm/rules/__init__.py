"""What vLLM cannot honour, or would refuse only after the pod has its GPUs."""

from typing import Final

from tandem.api.rules import Rule
from tandem.engines.vllm.rules import (
    adapters,
    args,
    batching,
    chain,
    env,
    offload,
    parallelism,
    peers,
    support,
    transfer,
)

RULES: Final[tuple[Rule, ...]] = (
    *support.RULES,
    *args.RULES,
    *env.RULES,
    *adapters.RULES,
    *batching.RULES,
    *offload.RULES,
    *transfer.RULES,
    *peers.RULES,
    *chain.RULES,
    *parallelism.RULES,
)
