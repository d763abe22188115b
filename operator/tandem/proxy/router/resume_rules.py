"""Which pods may continue a stream, and whether one is worth waiting for. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from tandem.engines.resuming import Obstacle
from tandem.proxy.pod import Pod
from tandem.state import Capability, Phase

WAIT_SECONDS: Final = 300.0  # for a pod: twice the default `restartAfter`
# An engine that is dying answers its probes for a moment more. One that is ready after this has survived.
SETTLE_SECONDS: Final = 10.0
MAX_TRIES: Final = 3  # of continuations that the engine refused, or that did not match the text sent


def has_same_weights(pod: Pod, kv_key: str) -> bool:
    return pod.state.kv_key == kv_key and Capability.RESUME in pod.state.capabilities


def eligible(usable: Iterable[Pod], kv_key: str, skip_until: Mapping[str, float], now: float) -> list[Pod]:
    """`skip_until` has the time until which each engine is not asked, by boot id."""
    return [
        pod for pod in usable if has_same_weights(pod, kv_key) and skip_until.get(pod.state.boot, 0.0) <= now
    ]


def has_lost_adapter(decodes: Sequence[Pod], adapter: str, version: str) -> bool:
    """Whether no pod has the version that a stream began with, or is loading it."""
    if not (adapter and any(pod.usable for pod in decodes)):
        return False
    listed = [(each.name, each.version) for pod in decodes for each in pod.state.adapters or ()]
    return (adapter, version) not in listed and all(pod.state.adapters is not None for pod in decodes)


def obstacle_to_waiting(decodes: Iterable[Pod], kv_key: str, waited: float) -> str:
    """Empty while a pod may still come: one that restarts, or the successor of the only one."""
    staying = [pod for pod in decodes if pod.state.phase != Phase.DRAINING]
    if any(pod.usable for pod in staying) and not any(has_same_weights(pod, kv_key) for pod in staying):
        is_older = any(pod.state.kv_key == kv_key for pod in staying)
        return Obstacle.NO_POD if is_older else Obstacle.OTHER_WEIGHTS
    return Obstacle.NO_POD if waited >= WAIT_SECONDS else ""
