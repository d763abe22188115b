"""For `tandem status`: how many requests meet each target, where the time goes, and what would help."""

import math
from collections.abc import Iterator
from typing import Final

from tandem.api.service import Service
from tandem.kube.objects import Object
from tandem.plan.latency import sizing
from tandem.plan.latency.profile import Profile, ratio

_MIN_STREAMS: Final = 0.5  # a fraction, since the routers' counts decay
_NOTABLE: Final = 0.25  # of a time


def shown(seconds: float) -> str:
    return (
        f"{seconds * 1000:.3g}ms"
        if seconds < 0.9995
        else f"{seconds:.3g}s"
        if seconds < 999
        else f"{seconds:.0f}s"
    )


def latency_report(profile: Profile, service: Service) -> Object:
    traffic, targets = profile.traffic, profile.targets
    counts = (
        ("firstToken", targets.first_token, traffic.first_tokens_met, traffic.streams),
        ("perToken", targets.per_token, traffic.per_token_met, traffic.answers),
    )
    report: Object = {
        "targets": {
            name: {"seconds": target, "met": round(met / count, 3) if count >= _MIN_STREAMS else None}
            for name, target, met, count in counts
            if target
        },
        "meanSeconds": {},
        "advice": [],
    }
    if traffic.first_tokens >= _MIN_STREAMS:
        report["meanSeconds"] = {name: round(seconds, 4) for name, seconds in _parts(profile).items()}
    missed = {
        name
        for name, each in report["targets"].items()
        if each["met"] is not None and each["met"] < sizing.SHARE
    }
    if "firstToken" in missed:
        report["advice"] += _for_first_token(profile, service)
    if "perToken" in missed:
        report["advice"] += _for_per_token(profile, service)
    report["advice"] += _for_pools(profile, is_per_token_missed="perToken" in missed)
    return report


def _parts(profile: Profile) -> dict[str, float]:
    """The first three add up to the mean first token. `decode` is the rest of an answer."""
    traffic = profile.traffic
    first_token, per_token = (
        ratio(traffic.first_token_seconds, traffic.first_tokens),
        ratio(traffic.per_token_seconds, traffic.answers),
    )
    parts = {"firstToken": first_token}
    if profile.prompts:
        prefill = min(profile.compute_seconds, first_token)
        transfer = min(profile.transfer_seconds, first_token - prefill)
        parts |= {"queue": first_token - prefill - transfer, "prefill": prefill, "transfer": transfer}
    return parts | {
        "decode": per_token * ratio(traffic.answer_tokens_per_second, traffic.requests_per_second),
        "perToken": per_token,
    }


def _for_first_token(profile: Profile, service: Service) -> Iterator[str]:
    best, traffic, role = sizing.best_first_token(profile), profile.traffic, profile.prompt_role
    if best and best > profile.targets.first_token:
        is_transfer = profile.transfer_seconds > profile.compute_seconds
        cure = (
            "a faster link between the pools"
            if is_transfer
            else f"faster GPUs or more parallelism for {role}"
        )
        yield (
            f"no number of replicas meets firstToken: one request in ten takes {shown(best)} or more "
            f"with no queue; it needs {cure}, shorter prompts or a higher target"
        )
        return
    needed, ready = math.ceil(sizing.replicas_for_first_token(profile) or 0), len(profile.prompt_pool.members)
    is_decode_full = any(member.waiting for member in profile.decode.members)
    if needed > ready:
        yield f"prompts queue on {role}: {_more_replicas(role, needed, ready, service)}"
    elif is_decode_full:
        yield "requests wait for a place in decode's batch: add replicas, or raise batching.maxSequences"
    elif (lost := 1 - ratio(traffic.first_tokens, traffic.streams)) > (1 - sizing.SHARE) / 2:
        yield f"{lost:.0%} of streams got no token: they were refused or failed, or their clients gave up"
    elif needed:
        yield f"{role} has enough replicas for firstToken now: the misses are from earlier"


def _for_per_token(profile: Profile, service: Service) -> Iterator[str]:
    best, ready = sizing.best_per_token(profile), len(profile.decode.members)
    if best and best > profile.targets.per_token:
        yield (
            f"no number of replicas meets perToken: a stream that is alone takes {shown(best)} for a token; "
            "it needs faster GPUs, more parallelism or speculation for decode, or a higher target"
        )
    elif (needed := math.ceil(sizing.replicas_for_per_token(profile) or 0)) > ready:
        yield f"decode's batches are too large: {_more_replicas('decode', needed, ready, service)}"
    elif best:
        yield "decode has enough replicas for perToken now: the misses are from earlier"


def _more_replicas(role: str, needed: int, ready: int, service: Service) -> str:
    pool = service.pool("prefill" if role == "prefill" else "decode")
    text = f"it needs about {needed} replicas, and {ready} {'serves' if ready == 1 else 'serve'}"
    if pool.autoscale is None:
        return f"{text}; raise {role}.replicas, or set {role}.autoscale"
    if (
        stated := "targetRequests"
        if pool.autoscale.target_requests
        else pool.autoscale.target_tokens and "targetTokens"
    ):
        return f"{text}; remove {role}.autoscale.{stated}, which wins over the targets"
    return (
        f"{text}; raise {role}.autoscale.max"
        if needed > pool.autoscale.max
        else f"{text}; it is being scaled"
    )


def _for_pools(profile: Profile, *, is_per_token_missed: bool) -> Iterator[str]:
    """A prefill pool costs a transfer, and saves the steps of running streams the time of the prompts."""
    engines, parts = len(profile.prefill.members) + len(profile.decode.members), _parts(profile)
    if not (profile.prompts and profile.traffic.answers >= _MIN_STREAMS):
        return
    busy = profile.prompt_work / engines
    if not profile.prefill.members:
        if is_per_token_missed and busy >= _NOTABLE:
            yield f"prompts hold up streams for {busy:.0%} of the engines' time: a prefill pool would help"
        return
    allowed = profile.targets.per_token or parts["perToken"] * (1 + _NOTABLE)
    share = ratio(parts["transfer"], parts["firstToken"])
    if share >= _NOTABLE and parts["perToken"] <= allowed * (1 - busy):
        yield (
            f"one pool would be faster than two: the transfer is {share:.0%} "
            f"of the first token, and prompts would take only {busy:.0%} of the engines' time; "
            "move prefill's replicas to decode"
        )
