"""vLLM, as the control plane sees it."""

from typing import Final

from tandem.engines.interface import Engine
from tandem.engines.vllm import connectors, launch, rules, sizing, speculation
from tandem.engines.vllm.flags import FLAGS
from tandem.engines.vllm.tier import VllmTierTrial

VLLM: Final = Engine(
    title="vLLM",
    default_version="0.33.0",
    version_pattern=r"v?([0-9]+\.[0-9]+\.[0-9]+(?:\.[0-9]+)?(?:rc[0-9]+|\.post[0-9]+|\.dev[0-9]+)?)",
    image=launch.image,
    launch=launch.launch,
    flags=FLAGS,
    sizing=sizing.sizing,
    rules=rules.RULES,
    connectors=connectors.CONNECTORS,
    speculative_methods=speculation.methods,
    fits_length=True,
    chains_connectors=True,
    loads_adapters_live=True,
    address_variables=("VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_HOST_IP"),
    old_driver_advice="on a data-center GPU with R535 or R570, set VLLM_ENABLE_CUDA_COMPATIBILITY=1",
    tasks=("generate", "embed", "score", "classify", "transcribe"),
    vendor_versions={"ascend": "0.23.0"},
    tier=VllmTierTrial(),
)
