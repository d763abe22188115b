"""What a model takes on each GPU of a pool.

Activations and the runtime's own memory are left out, so a refusal is safe and a count is an upper bound.
They enter only as headroom, which decides warnings and the lengths that are suggested.
"""

import bisect
import dataclasses
import math
from dataclasses import dataclass
from typing import Final

from tandem.api.names import Role
from tandem.engines.sizing import Batch, Sizing
from tandem.fit.caches import GpuCache
from tandem.fit.model import ModelShape

_HEADROOM: Final = 2 << 30
_LENGTH_STEP: Final = 256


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
    request: int  # the cache of one full-length request, as it decodes
    peak: int  # the same, while its prompt is computed
    requests: int | None  # in one replica
    spare: int | None  # beside the weights and the cache that the engine insists on


@dataclass(frozen=True)
class PoolModel:
    """A model in one pool: the input of the estimate."""

    role: Role
    shape: ModelShape
    file_bytes: int | None  # None: estimate the weights from the shape
    sizing: Sizing
    memory: int | None
    on_cpu: bool = False
    receives_kv: bool = False  # and so can have no pipeline stages

    def split(self, tensor: int, pipeline: int) -> "PoolModel":
        sizing = dataclasses.replace(self.sizing, tensor=tensor, pipeline=pipeline)
        return dataclasses.replace(self, sizing=sizing)

    @property
    def batch(self) -> Batch:
        return [each for each in self.sizing.batches if each.memory <= (self.memory or 0)][-1]

    @property
    def caches(self) -> GpuCache:
        kv_bytes = self.sizing.kv_bytes or self.shape.kv_bytes
        return GpuCache(self.shape.layers, self.sizing, kv_bytes, self.batch.tokens)

    @property
    def headroom(self) -> int:
        """What activations and the runtime are likely to take."""
        return min(_HEADROOM, (self.memory or 0) // 20) + self.batch.logit_bytes * self.shape.vocabulary


def size(count: int | None) -> str:
    if count is None:
        return "-"
    return f"{count / (1 << 30):.1f} GiB" if count >= 1 << 30 else f"{count / (1 << 20):.1f} MiB"


def estimate(pool: PoolModel) -> PoolFit:
    sizing, caches, weights = pool.sizing, pool.caches, _weights(pool)
    free = None if pool.memory is None else int(pool.memory * sizing.fraction) - weights
    cache = sizing.cache or (None if free is None else max(0, free))
    length = sizing.length or pool.shape.length
    if sizing.longest_that_fits and length and cache is not None:
        length = longest(pool, cache, length) or min(length, _LENGTH_STEP)
    request, peak = caches.request(length or 0), caches.request(length or 0, peak=True)
    requests = None
    if cache is not None and length and request:
        # Requests take turns to be at their peak.
        requests = max(0, cache - peak + request) // request * sizing.data * sizing.copies
    return PoolFit(
        role=pool.role,
        gpus=0 if pool.on_cpu else sizing.tensor * sizing.pipeline * sizing.data * sizing.copies,
        memory=pool.memory,
        weights=weights,
        cache=cache,
        token=caches.token(),
        length=length,
        request=request,
        peak=peak,
        requests=requests,
        spare=None if free is None else free - (sizing.cache or peak * sizing.reserved_requests),
    )


def longest(pool: PoolModel, cache: int, limit: int) -> int:
    """The longest length up to `limit` with which the engine is likely to start. 0 if there is none."""
    available, caches = cache - (0 if pool.sizing.cache else pool.headroom), pool.caches

    def needed(length: int) -> int:
        return caches.request(length, peak=True) * pool.sizing.reserved_requests

    if needed(limit) <= available:
        return limit
    return bisect.bisect_right(range(_LENGTH_STEP, limit, _LENGTH_STEP), available, key=needed) * _LENGTH_STEP


def _weights(pool: PoolModel) -> int:
    weights, sizing, layers = pool.shape.weights, pool.sizing, len(pool.shape.layers)
    stage = math.ceil(layers / sizing.pipeline) / layers
    # Data-parallel ranks each hold the rest of the model, but share the experts between them.
    experts = weights.experts / weights.parameters
    share = (1 - experts + experts / sizing.data) * stage / sizing.tensor
    return max(0, round(weights.loaded(pool.file_bytes, sizing) * share) - sizing.offloaded)
