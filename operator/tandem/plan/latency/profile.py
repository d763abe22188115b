"""A service's traffic and its engines' timings, merged from the routers' reports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import astuple

from tandem.curves import Point, seconds_at
from tandem.plan.observe.routers import serving_members
from tandem.state import MemberState, RouterState, Targets, Timings, Traffic


class PromptSize(NamedTuple):
    share: float  # of the requests
    compute: float  # seconds, with nothing ahead of it
    transfer: float  # from there to the first token


@dataclass(frozen=True)
class Pool:
    """The engines of one pool that serve, and time their work."""

    members: Sequence[MemberState]

    @cached_property
    def timings(self) -> list[Timings]:
        return [member.timings for member in self.members if member.timings]

    @cached_property
    def speed(self) -> float:
        """Of one engine, in prompt tokens a second. 0 if none has been timed."""
        work = [member.prompts for member in self.members if member.prompts]
        return ratio(sum(each.timed_tokens for each in work), sum(each.timed_seconds for each in work))

    @cached_property
    def prompt_seconds(self) -> float:
        """The mean from a prompt's arrival here to its first token."""
        timings = self.timings
        return ratio(
            sum(each.first_token_seconds for each in timings), sum(each.first_tokens for each in timings)
        )

    @cached_property
    def step(self) -> Point:
        """The mean batch lately, and the time of a step with it."""
        tokens = sum(each.tokens for each in self.timings)
        return (
            ratio(sum(each.token_batches for each in self.timings), tokens),
            ratio(sum(each.token_seconds for each in self.timings), tokens),
        )

    def curve(self, name: str) -> list[Point]:
        """The engines' mean for each doubling of the size."""
        by_size: dict[int, list[Point]] = {}
        for timings in self.timings:
            for point in getattr(timings, name):
                by_size.setdefault(int(point[0]).bit_length(), []).append(point)
        return sorted((fmean(x for x, _ in each), fmean(y for _, y in each)) for each in by_size.values())


@dataclass(frozen=True)
class Profile:
    traffic: Traffic  # of all routers together
    prefill: Pool
    decode: Pool

    @classmethod
    def of(cls, routers: Sequence[RouterState], targets: Targets) -> "Profile":
        """A router that has yet to hear of these targets is left out."""
        own = [router.traffic for router in routers if router.traffic and router.traffic.targets == targets]
        members = serving_members(routers)
        prefill, decode = ([each for each in members if each.role == role] for role in ("prefill", "decode"))
        return cls(_total(own, targets), Pool(prefill), Pool(decode))

    @property
    def targets(self) -> Targets:
        return self.traffic.targets

    @property
    def prompt_role(self) -> str:
        """The pool that computes prompts."""
        return "prefill" if self.prefill.members else "decode"

    @property
    def prompt_pool(self) -> Pool:
        return self.prefill if self.prefill.members else self.decode

    @cached_property
    def prompts(self) -> list[PromptSize]:
        """Empty until a prompt has been timed."""
        pool, count = self.prompt_pool, sum(count for _, count in self.traffic.prompts)
        if not (pool.speed and count):
            return []
        alone = pool.curve("prompts")
        transfers = self.decode.curve("transfers") if self.prefill.members else []
        return [
            PromptSize(
                each / count, _compute_seconds(tokens, alone, pool.speed), seconds_at(transfers, tokens)
            )
            for tokens, each in self.traffic.prompts
        ]

    @property
    def compute_seconds(self) -> float:
        return sum(each.share * each.compute for each in self.prompts)

    @property
    def transfer_seconds(self) -> float:
        return sum(each.share * each.transfer for each in self.prompts)

    @property
    def queue_seconds(self) -> float:
        """The mean wait in the pool that computes prompts."""
        return max(self.prompt_pool.prompt_seconds - self.compute_seconds, 0.0)

    @property
    def prompt_work(self) -> float:
        """How many engines the prompts keep busy. Short ones share steps, and so take less time."""
        by_speed = ratio(self.traffic.prompt_tokens_per_second, self.prompt_pool.speed)
        return min(self.traffic.requests_per_second * self.compute_seconds, by_speed)


def ratio(total: float, count: float) -> float:
    return total / count if count > 0 else 0.0


def _compute_seconds(tokens: float, alone: Sequence[Point], speed: float) -> float:
    if not alone:
        return tokens / speed
    if tokens < alone[0][0]:
        return alone[0][1] * tokens / alone[0][0]
    return seconds_at(alone, tokens) + max(tokens - alone[-1][0], 0) / speed


def _total(reports: Iterable[Traffic], targets: Targets) -> Traffic:
    total = Traffic(targets)
    for report in reports:
        # Sums add up, and the lists of prompts are joined.
        total = Traffic(
            targets, *(a + b for a, b in zip(astuple(total)[1:], astuple(report)[1:], strict=True))
        )
    return total
