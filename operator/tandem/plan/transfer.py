"""Whether KV moves between the pools, from the verdicts that decode sidecars publish."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tandem.plan.finding import Finding, Level
from tandem.plan.sight import Sight
from tandem.state import Pair, Verdict


@dataclass(frozen=True)
class Transfer:
    status: Literal["True", "False", "Unknown"]
    findings: Sequence[Finding]  # the first gives the condition its reason
    unsettled: Sequence[Finding] = ()  # what keeps the service from being Ready


def judge_transfer(
    prefills: Sequence[str], decodes: Sequence[str], sight: Sight, earlier: Sequence[str]
) -> Transfer:
    """`prefills` and `decodes` are the pods that serve; `earlier` are the lines of the last status."""
    if not prefills or not decodes:
        pool = "decode" if prefills else "prefill"
        return Transfer("Unknown", [Finding(Level.PROGRESS, "NoPair", f"no {pool} engine is ready")])
    if not sight.routers:
        unheard = [_unheard(sight)]
        return Transfer("Unknown", unheard, unheard)

    pairs = current_pairs(prefills, decodes, sight)
    proven = [(decode, pair) for decode, pair in pairs if pair.verdict == Verdict.PROVEN]
    failed = [(decode, pair) for decode, pair in pairs if _is_broken(decode, pair, earlier)]
    broken = [broken_pair(decode, pair) for decode, pair in failed]
    lacking = [pod for pod in (*prefills, *decodes) if pod not in _engines(proven)]
    if set(lacking) & _engines(failed):
        return Transfer("False", broken, broken)
    trying = [Finding(Level.PROGRESS, "Proving", f"{pod}: its hand-off is being tried") for pod in lacking]
    if not proven:
        return Transfer("Unknown", trying, trying)
    return Transfer("True", [*broken, _proof(proven)], trying)


def current_pairs(prefills: Sequence[str], decodes: Sequence[str], sight: Sight) -> list[tuple[str, Pair]]:
    return [
        (decode, pair)
        for decode in decodes
        if (member := sight.member(decode))
        for pair in member.pairs
        # A verdict on an earlier run of the engine says nothing of this one.
        if pair.prefill in prefills and (peer := sight.member(pair.prefill)) and peer.boot == pair.boot
    ]


def broken_pair(decode: str, pair: Pair) -> Finding:
    headline = f"{pair.prefill} -> {decode}: hand-off is broken"
    return Finding(Level.TROUBLE, "PairBroken", headline, pair.detail, restless=True)


def describe_proof(pair: Pair) -> str:
    """Such as "256 tokens, 5.9 MB at 412.0 MB/s", less what the engine does not count."""
    parts = [f"{pair.tokens} tokens"] if pair.tokens else []
    if pair.bytes:
        rate = f" at {size(pair.bytes / pair.seconds)}/s" if pair.seconds > 0 else ""
        parts.append(size(pair.bytes) + rate)
    return ", ".join(parts)


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def _unheard(sight: Sight) -> Finding:
    if not sight.error:
        return Finding(Level.PROGRESS, "NoRouter", "no router has reported on the hand-off yet")
    headline = "the operator cannot read the routers' state"
    fix = "let it reach port 8001 of the router pods"
    return Finding(Level.TROUBLE, "RoutersUnreachable", headline, sight.error, fix, restless=True)


def _is_broken(decode: str, pair: Pair, earlier: Sequence[str]) -> bool:
    # A broken pair that is being tried again stays broken until it is proven.
    retried = any(line.startswith(broken_pair(decode, pair).headline) for line in earlier)
    return pair.verdict == Verdict.BROKEN or (pair.verdict == Verdict.TRYING and retried)


def _engines(pairs: Sequence[tuple[str, Pair]]) -> set[str]:
    return {pod for decode, pair in pairs for pod in (decode, pair.prefill)}


def _proof(proven: Sequence[tuple[str, Pair]]) -> Finding:
    def rate(entry: tuple[str, Pair]) -> float:
        return entry[1].bytes / entry[1].seconds if entry[1].bytes and entry[1].seconds > 0 else float("inf")

    decode, pair = min(proven, key=rate)
    headline = f"KV moved from {pair.prefill} to {decode}"
    if len(proven) > 1:
        headline += f", the slowest of {len(proven)} proven pairs"
    return Finding(Level.PROGRESS, "Proven", headline, describe_proof(pair))
