"""What a model takes on each GPU of a pool, and what is wrong with that.

Activations and the runtime's own memory are left out, so a refusal is safe and a count is an upper bound.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from tandem.api.faults import Fault, Severity, warning
from tandem.api.names import Role
from tandem.engines.sizing import Sizing
from tandem.fit.model import Shape

_DOUBT: Final = 0.05  # of the weights, where the files do not settle their size
_HEADROOM: Final = 2 << 30
_GPUS_A_NODE: Final = 8
_MOST_STAGES: Final = 16


@dataclass(frozen=True)
class PoolFit:
    """Bytes are those of the fullest GPU."""

    role: Role
    gpus: int  # of one replica
    memory: int | None
    weights: int
    cache: int | None
    token: int
    length: int | None
    request: int  # the cache of one full-length request
    requests: int | None  # in one replica
    spare: int | None  # beside the weights and the cache that the engine insists on


@dataclass(frozen=True)
class Problem:
    role: Role
    shape: Shape
    file_bytes: int | None  # None: estimate the weights from the shape
    sizing: Sizing
    memory: int | None
    on_cpu: bool = False
    receives_kv: bool = False  # and so can have no pipeline stages

    def split(self, tensor: int, pipeline: int) -> "Problem":
        sizing = dataclasses.replace(self.sizing, tensor=tensor, pipeline=pipeline)
        return dataclasses.replace(self, sizing=sizing)


def size(count: int | None) -> str:
    if count is None:
        return "-"
    return f"{count / (1 << 30):.1f} GiB" if count >= 1 << 30 else f"{count / (1 << 20):.1f} MiB"


def estimate(problem: Problem) -> PoolFit:
    shape, sizing = problem.shape, problem.sizing
    stage = math.ceil(shape.layers / sizing.pipeline) / shape.layers
    # Data-parallel ranks each hold the rest of the model, but share the experts between them.
    experts = shape.expert_parameters / shape.parameters
    share = (1 - experts + experts / sizing.data) * stage / sizing.tensor
    weights = max(0, round(_weight_bytes(problem) * share) - sizing.offloaded)
    # A latent cache is whole on every GPU, and so is a KV head once there are more GPUs than heads.
    values = shape.latent or 2 * max(1, shape.kv_heads // sizing.tensor) * shape.head_size
    layer = values * (sizing.kv_bytes or shape.kv_bytes or sizing.dtype_bytes) * stage / sizing.context_split
    length = sizing.length or shape.length
    tokens = (length or 0) * shape.full_layers + min(length or 0, shape.window) * shape.window_layers
    request, cache, spare = round(layer * tokens), sizing.cache, None
    if problem.memory is not None:
        free = int(problem.memory * sizing.fraction) - weights
        spare = free - (request * sizing.reserved_requests if cache is None else cache)
        cache = max(0, free) if cache is None else cache
    return PoolFit(
        role=problem.role,
        gpus=0 if problem.on_cpu else sizing.tensor * sizing.pipeline * sizing.data,
        memory=problem.memory,
        weights=weights,
        cache=cache,
        token=round(layer * (shape.full_layers + shape.window_layers)),
        length=length,
        request=request,
        requests=cache // request * sizing.data if cache is not None and request else None,
        spare=spare,
    )


def faults(problem: Problem) -> Iterator[Fault]:
    for rule in (heads_divide, stages_have_layers, experts_exist, length_is_the_models, memory_suffices):
        yield from rule(problem)


def heads_divide(problem: Problem) -> Iterator[Fault]:
    shape, tensor = problem.shape, problem.sizing.tensor
    if not _divides(shape, tensor):
        heads = f"{shape.heads} attention heads" if shape.heads % tensor else f"{shape.kv_heads} KV heads"
        sizes = ", ".join(str(each) for each in range(1, 65) if _divides(shape, each))
        fix = f"use one of {sizes}" + (f"; {advice}" if (advice := _smallest(problem)) else "")
        reason = f"the model's {heads} cannot be divided between {tensor} GPUs"
        yield Fault(f"spec.{problem.role}.parallelism.tensor", reason, fix)


def stages_have_layers(problem: Problem) -> Iterator[Fault]:
    if problem.sizing.pipeline > problem.shape.layers:
        reason = f"{problem.sizing.pipeline} stages are more than the model's {problem.shape.layers} layers"
        yield warning(f"spec.{problem.role}.parallelism.pipeline", reason, "lower it")


def experts_exist(problem: Problem) -> Iterator[Fault]:
    if problem.sizing.expert and problem.shape.dense:
        yield Fault(f"spec.{problem.role}.parallelism.expert", "the model has no experts", "remove it")


def length_is_the_models(problem: Problem) -> Iterator[Fault]:
    length, longest = problem.sizing.length, problem.shape.longest
    if length and longest and length > longest:
        reason = f"{length} is beyond the model's {longest} tokens"
        severity: Severity = "warning" if problem.sizing.any_length else "error"
        yield Fault("spec.model.maxLength", reason, f"lower it to {longest}", severity)


def memory_suffices(problem: Problem) -> Iterator[Fault]:
    fit, sizing, role = estimate(problem), problem.sizing, problem.role
    path = f"spec.{role}.resources.limits.memory" if problem.on_cpu else f"spec.{role}.parallelism"
    path = f"spec.{role}.gpu.count" if sizing.gguf and not problem.on_cpu else path
    more = (
        "raise the limit" if problem.on_cpu else _smallest(problem) or "use larger GPUs, or a quantized model"
    )
    settled = problem.file_bytes and not (problem.shape.optional_parts or sizing.quantized_bytes)
    usable, doubt = int((fit.memory or 0) * sizing.fraction), 0 if settled else fit.weights * _DOUBT
    each = "" if problem.on_cpu else " on each GPU"

    def severity(certain: bool) -> Severity:
        return "error" if certain and sizing.certain else "warning"

    if fit.memory is not None and (total := fit.weights + (sizing.cache or 0)) > usable:
        what = "weights and KV cache" if sizing.cache else "weights"
        reason = f"the model does not fit: its {what} take {size(total)}{each}, and {size(usable)} is usable"
        yield Fault(path, reason, more, severity(total - doubt > usable))
    elif fit.cache is not None and (needed := fit.request * sizing.reserved_requests) > fit.cache:
        count = sizing.reserved_requests
        reason = (
            f"{'one request' if count == 1 else f'{count} requests'} of {fit.length} tokens would take "
            f"{size(needed)} of KV cache{each}, and {role} has {size(fit.cache)}"
        )
        room = fit.cache - (0 if sizing.cache else _headroom(problem))
        tokens = room // (count * max(1, fit.token)) // 256 * 256
        other = "raise the cache's size in args" if sizing.cache else more
        fix = f"set it to {tokens} or less, or {other}" if tokens > 0 else other
        certain = problem.shape.exact and needed > fit.cache + (0 if sizing.cache else doubt)
        yield Fault("spec.model.maxLength", reason, fix, severity(certain))
    elif fit.spare is not None and fit.spare < _headroom(problem):
        yield warning(path, f"only {size(fit.spare)} is left{each} for activations and the runtime", more)


def _weight_bytes(problem: Problem) -> float:
    shape, sizing, files = problem.shape, problem.sizing, problem.file_bytes
    if files and (shape.quantized_bits or sizing.gguf):
        return files
    parameters: float = shape.parameters
    if files:
        parameters = files / (shape.stored_bytes or (4 if files > 3 * shape.parameters else 2))
    each = shape.quantized_bits / 8 if shape.quantized_bits else sizing.quantized_bytes or sizing.dtype_bytes
    embedding = shape.embedding_parameters / shape.parameters  # never quantized
    return parameters * (embedding * sizing.dtype_bytes + (1 - embedding) * each)


def _divides(shape: Shape, tensor: int) -> bool:
    kv_heads_divide = shape.latent or shape.kv_heads % tensor == 0 or tensor % shape.kv_heads == 0
    return shape.heads % tensor == 0 and bool(kv_heads_divide)


def _headroom(problem: Problem) -> int:
    return min(_HEADROOM, (problem.memory or 0) // 20)


def _smallest(problem: Problem) -> str | None:
    """The fewest GPUs that fit: a tensor split where one will do, since not every pool takes a pipeline."""
    if problem.memory is None or problem.on_cpu:
        return None
    if problem.sizing.gguf:
        splits = [(1, count) for count in range(1, _GPUS_A_NODE + 1)]
    else:
        sizes = [each for each in range(1, _GPUS_A_NODE + 1) if _divides(problem.shape, each)]
        wider = [(n * _GPUS_A_NODE, 1) for n in range(2, _MOST_STAGES + 1)]
        splits = [(each, 1) for each in sizes] + (
            [split for split in wider if _divides(problem.shape, split[0])]
            if problem.receives_kv
            else [(sizes[-1], n) for n in range(2, _MOST_STAGES + 1)]
        )
    for tensor, pipeline in splits:
        if _is_short(problem.split(tensor, pipeline)):
            continue
        if problem.sizing.gguf:
            return f"use the smallest gpu.count that fits: {pipeline}"
        text = f"tensor: {tensor}" + (f", pipeline: {pipeline}" if pipeline > 1 else "")
        wide = tensor * pipeline
        if pipeline > 1 and _divides(problem.shape, wide) and not _is_short(problem.split(wide, 1)):
            text += f" (or tensor: {wide})"
        if wide > _GPUS_A_NODE:
            text += f", with nodes: {pipeline if pipeline > 1 else wide // _GPUS_A_NODE} at 8 GPUs a node"
        return f"use the smallest parallelism that fits, {text}"
    return None


def _is_short(problem: Problem) -> bool:
    return (estimate(problem).spare or 0) < _headroom(problem)
