"""Flags for what goes with the model: its task, adapters and structured output."""

import json
from typing import Final

from tandem.api.service import Service
from tandem.engines.flags import stated
from tandem.engines.vllm.release import release

RUNNER: Final = (0, 10, 1)
# For --max-loras. With vLLM's default of 1, a batch serves one adapter only. Each slot takes GPU memory.
_MAX_SLOTS: Final = 8
_LIVE_SLOTS: Final = 4


def compact(config: object) -> str | None:
    return json.dumps(config, separators=(",", ":"), ensure_ascii=False) if config else None


def words(service: Service) -> list[str]:
    return [*stated(_task(service) | _structure(service)), *_adapters(service)]


def defaults(service: Service) -> dict[str, object]:
    """Flags that `args` may state differently."""
    flags: dict[str, object] = {}
    if slots := _LIVE_SLOTS if service.loads_adapters_live else min(len(service.start_adapters), _MAX_SLOTS):
        flags |= {"--enable-lora": True, "--max-loras": slots}
    if service.spec.engine.speculative and release(service) < (0, 6, 3):
        flags["--use-v2-block-manager"] = True
    return flags


def _task(service: Service) -> dict[str, object]:
    version = release(service)
    # The model's architecture says which kind of pooling it does, and whether it takes audio.
    if not service.spec.model.is_pooling or version < (0, 6, 4):  # until then the model alone decides
        return {}
    if version >= RUNNER:
        return {"--runner": "pooling"}
    return {"--task": "embed" if version >= (0, 6, 6) else "embedding"}


def _structure(service: Service) -> dict[str, object]:
    backend = service.spec.engine.structured_output
    if backend and release(service) >= (0, 11):
        return {"--structured-outputs-config": compact({"backend": backend})}
    return {"--guided-decoding-backend": backend}


def _adapters(service: Service) -> list[str]:
    modules = []
    for adapter in service.start_adapters:
        path = service.locate(adapter.uri).location
        # The short form, which every version reads, cannot hold these two characters.
        plain = not {",", "="} & set(adapter.name + path)
        modules.append(
            f"{adapter.name}={path}" if plain else str(compact({"name": adapter.name, "path": path}))
        )
    return ["--lora-modules", *modules] if modules else []
