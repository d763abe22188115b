"""What is wrong with a model in a pool. Only what is certain to fail is an error."""

import dataclasses
from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, Severity, warning
from tandem.fit.memory import PoolFit, PoolModel, estimate, longest, size
from tandem.fit.model import ModelShape

_UNCERTAINTY: Final = 0.05  # of the weights, where the files do not give their exact size
_GPUS_PER_NODE: Final = 8
_MAX_STAGES: Final = 16
_OVERFLOW: Final = {
    "nowhere": "",
    "host": ", so some layers will run on the CPU, slowly",
    "disk": ", so weights will be read from disk again for every token",
    "unknown": ", unless the engine's settings move or shrink enough of them",
}


def faults(pool: PoolModel) -> Iterator[Fault]:
    for rule in (heads_divide, stages_have_layers, experts_exist, length_is_the_models, memory_suffices):
        yield from rule(pool)


def heads_divide(pool: PoolModel) -> Iterator[Fault]:
    shape, tensor = pool.shape, pool.sizing.tensor
    if heads := _undivided(shape, tensor):
        sizes = ", ".join(str(each) for each in range(1, 65) if _divides(shape, each))
        fix = f"use one of {sizes}" + (f"; {advice}" if (advice := _smallest_split_advice(pool)) else "")
        reason = f"the model's {heads} cannot be divided between {tensor} GPUs"
        yield Fault(f"spec.{pool.role}.parallelism.tensor", reason, fix)


def stages_have_layers(pool: PoolModel) -> Iterator[Fault]:
    if pool.sizing.pipeline > (layers := len(pool.shape.layers)):
        reason = f"{pool.sizing.pipeline} stages are more than the model's {layers} layers"
        yield warning(f"spec.{pool.role}.parallelism.pipeline", reason, "lower it")


def experts_exist(pool: PoolModel) -> Iterator[Fault]:
    if pool.sizing.expert and pool.shape.dense:
        yield Fault(f"spec.{pool.role}.parallelism.expert", "the model has no experts", "remove it")


def length_is_the_models(pool: PoolModel) -> Iterator[Fault]:
    length, limit = pool.sizing.length, pool.shape.longest
    if length and limit and length > limit:
        reason = f"{length} is beyond the model's {limit} tokens"
        severity: Severity = "warning" if pool.sizing.any_length else "error"
        yield Fault("spec.model.maxLength", reason, f"lower it to {limit}", severity)


def memory_suffices(pool: PoolModel) -> Iterator[Fault]:
    fit = estimate(pool)
    checks = (_cache_beyond_the_limit, _weights_do_not_fit, _cache_is_too_small, _little_is_left)
    if fault := next(filter(None, (check(pool, fit) for check in checks)), None):
        yield fault


def _cache_beyond_the_limit(pool: PoolModel, fit: PoolFit) -> Fault | None:
    """Weights that are mapped from a file can be dropped from memory, but a cache cannot."""
    needed = fit.request * pool.sizing.reserved_requests
    if pool.sizing.overflow != "disk" or fit.memory is None or needed <= fit.memory:
        return None
    reason = (
        f"the model does not fit: the KV cache of {_requests(pool, fit)} takes {size(needed)} "
        f"beside {size(fit.weights)} of weights, and the limit is {size(fit.memory)}"
    )
    return Fault(_path(pool), reason, "raise the limit, or lower model.maxLength or batching.maxSequences")


def _weights_do_not_fit(pool: PoolModel, fit: PoolFit) -> Fault | None:
    sizing, total = pool.sizing, fit.weights + (pool.sizing.cache or 0)
    if fit.memory is None or total <= (usable := int(fit.memory * sizing.fraction)):
        return None
    what = "weights and KV cache" if sizing.cache else "weights"
    reason = (
        f"the model does not fit: its {what} take {size(total)}{_on_each_gpu(pool)}, "
        f"and {size(usable)} is usable"
    )
    most = usable if sizing.certain else fit.memory
    certain = sizing.overflow == "nowhere" and total - _uncertain_bytes(pool, fit) > most
    return Fault(_path(pool), reason + _OVERFLOW[sizing.overflow], _memory_advice(pool), _severity(certain))


def _cache_is_too_small(pool: PoolModel, fit: PoolFit) -> Fault | None:
    sizing = pool.sizing
    if fit.cache is None or not fit.length or (needed := fit.peak * sizing.reserved_requests) <= fit.cache:
        return None
    reason = (
        f"{_requests(pool, fit)} would take {size(needed)} of KV cache{_on_each_gpu(pool)}, "
        f"and {pool.role} has {size(fit.cache)}{_OVERFLOW[sizing.overflow]}"
    )
    fix = "raise the cache's size in args" if sizing.cache else _memory_advice(pool)
    if tokens := longest(pool, fit.cache, fit.length):
        fix = f"set it to {tokens} or less, or {fix}"
    # The peak depends on defaults that vary by GPU and release, so a refusal does not rest on it.
    margin = 0 if sizing.cache else _uncertain_bytes(pool, fit)
    is_short = fit.request * sizing.reserved_requests > fit.cache + margin
    certain = is_short and sizing.certain and sizing.overflow == "nowhere" and not sizing.longest_that_fits
    return Fault("spec.model.maxLength", reason, fix, _severity(certain))


def _little_is_left(pool: PoolModel, fit: PoolFit) -> Fault | None:
    if fit.spare is None or fit.spare >= pool.headroom:
        return None
    reason = (
        f"only {size(fit.spare)} is left{_on_each_gpu(pool)} for activations and the runtime, "
        f"which may take {size(pool.headroom)}"
    )
    return warning(_path(pool), reason, _memory_advice(pool))


def _severity(certain: bool) -> Severity:
    return "error" if certain else "warning"


def _uncertain_bytes(pool: PoolModel, fit: PoolFit) -> float:
    requantized = pool.sizing.quantized_bytes and not pool.shape.weights.is_quantized(pool.file_bytes)
    is_exact = pool.file_bytes and not (pool.shape.optional_parts or requantized)
    return 0 if is_exact else fit.weights * _UNCERTAINTY


def _path(pool: PoolModel) -> str:
    field = "resources.limits.memory" if pool.on_cpu else "gpu.count" if pool.sizing.gguf else "parallelism"
    return f"spec.{pool.role}.{field}"


def _on_each_gpu(pool: PoolModel) -> str:
    return "" if pool.on_cpu else " on each GPU"


def _requests(pool: PoolModel, fit: PoolFit) -> str:
    count = pool.sizing.reserved_requests
    return f"{'one request' if count == 1 else f'{count} requests'} of {fit.length} tokens"


def _memory_advice(pool: PoolModel) -> str:
    if pool.on_cpu:
        return "raise the limit"
    return _smallest_split_advice(pool) or "use larger GPUs, or a quantized model"


def _undivided(shape: ModelShape, tensor: int) -> str | None:
    """The heads that `tensor` does not divide. KV heads may also be copied to several GPUs."""
    if shape.heads % tensor:
        return f"{shape.heads} attention heads"
    counts = sorted(cache.heads for cache in shape.token_caches)
    return next((f"{count} KV heads" for count in counts if count % tensor and tensor % count), None)


def _divides(shape: ModelShape, tensor: int) -> bool:
    return _undivided(shape, tensor) is None


def _smallest_split_advice(pool: PoolModel) -> str | None:
    """The fewest GPUs that fit: a tensor split where one will do, since not every pool takes a pipeline."""
    if pool.memory is None or pool.on_cpu:
        return None
    if pool.sizing.gguf:
        splits = [(1, count) for count in range(1, _GPUS_PER_NODE + 1)]
    else:
        sizes = [each for each in range(1, _GPUS_PER_NODE + 1) if _divides(pool.shape, each)]
        wider = [(n * _GPUS_PER_NODE, 1) for n in range(2, _MAX_STAGES + 1)]
        splits = [(each, 1) for each in sizes] + (
            [split for split in wider if _divides(pool.shape, split[0])]
            if pool.receives_kv
            else [(sizes[-1], n) for n in range(2, _MAX_STAGES + 1)]
        )
    for tensor, pipeline in splits:
        if _lacks_memory(pool.split(tensor, pipeline)):
            continue
        if pool.sizing.gguf:
            return f"use the smallest gpu.count that fits: {pipeline}"
        text = f"tensor: {tensor}" + (f", pipeline: {pipeline}" if pipeline > 1 else "")
        wide = tensor * pipeline
        if pipeline > 1 and _divides(pool.shape, wide) and not _lacks_memory(pool.split(wide, 1)):
            text += f" (or tensor: {wide})"
        if wide > _GPUS_PER_NODE:
            text += f", with nodes: {pipeline if pipeline > 1 else wide // _GPUS_PER_NODE} at 8 GPUs per node"
        return f"use the smallest parallelism that fits, {text}"
    return None


def _lacks_memory(pool: PoolModel) -> bool:
    whole = dataclasses.replace(pool.sizing, longest_that_fits=False)
    # With a length of auto, advise what gives the model's whole length.
    return (estimate(dataclasses.replace(pool, sizing=whole)).spare or 0) < pool.headroom
