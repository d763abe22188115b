"""Warnings about pairs that start, or nearly, and then cannot reach or read each other."""

import json
from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, warning
from tandem.api.service import Service
from tandem.engines.images import is_official
from tandem.engines.vllm import connectors
from tandem.engines.vllm.flags import FLAGS

_BACKEND_FLAGS: Final = ("--attention-backend", "--attention-config.backend")
_DEVICE_NETWORK: Final = "/etc/hccn.conf"


def different_gpus_use_one_attention_back_end(service: Service) -> Iterator[Fault]:
    products = [service.gpu(role).product for role in service.roles]
    if not _uses_nixl(service) or len(set(products)) < 2:
        return
    if any(FLAGS.in_args(service, "decode", flag) for flag in _BACKEND_FLAGS):
        return
    if "backend" in (FLAGS.in_args(service, "decode", "--attention-config") or ""):
        return
    reason = "differs between the pools, so vLLM may choose attention back ends that NIXL refuses to pair"
    fix = "state one that both GPUs have in spec.engine.args, such as --attention-backend FLASH_ATTN"
    yield warning(service.gpu_path("prefill" if products[0] else "decode", "product"), reason, fix)


def a_cpu_pair_has_nixl(service: Service) -> Iterator[Fault]:
    lacks_nixl = is_official(service.spec.engine.image, "vllm/vllm-openai-cpu")
    if _uses_nixl(service) and lacks_nixl and "none" in map(service.vendor, service.roles):
        reason = "vLLM's official CPU image has no NIXL, so a pair does not start on it"
        fix = (
            f"name an image built with `FROM vllm/vllm-openai-cpu:v{service.engine_version}` "
            "and `RUN uv pip install --no-deps nixl nixl-cu12`"
        )
        yield warning("spec.engine.image", reason, fix)


def an_ascend_pair_sees_its_device_network(service: Service) -> Iterator[Fault]:
    for role in service.roles if service.transfer else ():
        templates = json.dumps([service.spec.pod_template, service.pool(role).pod_template])
        if service.vendor(role) == "ascend" and _DEVICE_NETWORK not in templates:
            reason = f"does not mount the node's {_DEVICE_NETWORK}, which vllm-ascend requires for a pair"
            yield warning(
                "spec.podTemplate", reason, "add it as a hostPath, as docs/reference/topologies.md shows"
            )


def _uses_nixl(service: Service) -> bool:
    return isinstance(connectors.of(service), connectors.Nixl)


RULES: Final = (
    different_gpus_use_one_attention_back_end,
    a_cpu_pair_has_nixl,
    an_ascend_pair_sees_its_device_network,
)
