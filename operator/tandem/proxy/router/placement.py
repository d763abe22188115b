"""Which member of a pool gets a request. No I/O."""

import math
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from tandem.proxy.members import Member
from tandem.proxy.router.prefix import PrefixIndex, Prompt

LOAD_FACTOR = 1.25  # a member may carry this much of the mean load, and some slack, for its cache's sake
_SPREAD = 2.0  # a shared prefix gets this many times the members that its share of the traffic would fill
_WINDOW = 2048
_MASK = (1 << 30) - 1

_load = attrgetter("load")


class Candidates:
    """The usable members of a pool, arranged once for many choices."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = list(members)
        self.by_boot = {member.state.boot: member for member in members}
        self.salts = [member.salt for member in members]

    def without(self, tried: Sequence[Member]) -> "Candidates":
        return Candidates([member for member in self.members if member not in tried])


class Placement:
    def __init__(self) -> None:
        self.index = PrefixIndex()
        self._roots: Counter[int] = Counter()
        self._requests = self._turn = 0

    def least_loaded(self, candidates: Candidates) -> Member:
        # Ties go round, or light traffic would all land on the first member.
        members = candidates.members
        self._turn += 1
        start = self._turn % len(members)
        if not members[start].load:
            return members[start]
        return min(members[start:] + members[:start], key=_load)

    def by_prefix(self, candidates: Candidates, prompt: Prompt, slack: int) -> Member:
        members = candidates.members
        if len(members) == 1:
            return members[0]
        share = self._share(prompt.root)
        holder = self._holder(candidates, prompt, slack)
        return holder or self._home(candidates, prompt, share, slack)

    def _holder(self, candidates: Candidates, prompt: Prompt, slack: int) -> Member | None:
        """Whoever has most of this conversation. The part that all share says nothing: see `_home`."""
        worthwhile = min(prompt.anchor_end, prompt.shared_end + prompt.size // 4)
        cap = 0.0
        for mark, end in zip(reversed(prompt.marks), reversed(prompt.ends), strict=True):
            if end < worthwhile:
                break
            best = None
            for boot in self.index.holders(mark):
                member = candidates.by_boot.get(boot)
                if member and (best is None or member.load < best.load):
                    best = member
            if best and (best.load <= slack or best.load <= (cap := cap or _cap(candidates, slack))):
                return best
        return None

    def _home(self, candidates: Candidates, prompt: Prompt, share: float, slack: int) -> Member:
        """By rendezvous hash, so routers agree: the root picks a few members, and the anchor one."""
        members = candidates.members
        width = math.ceil(share * len(members) * _SPREAD)
        key = prompt.root & _MASK | 1
        if width <= 1:
            scores = [salt * key & _MASK for salt in candidates.salts]
            home = members[scores.index(max(scores))]
        else:
            few = members if width >= len(members) else _ranked(members, prompt.root)[:width]
            home = _first(few, prompt.anchor)
        if home.load <= slack or home.load <= (cap := _cap(candidates, slack)):
            return home
        free = [member for member in members if member.load <= cap]
        return _first(_ranked(free, prompt.root)[: max(width - 1, 1)], prompt.anchor)

    def _share(self, root: int) -> float:
        """This root's share of recent requests. Routers see alike, since a Service deals at random."""
        if self._requests >= _WINDOW:
            self._roots = Counter({key: count // 2 for key, count in self._roots.items() if count > 1})
            self._requests //= 2
        self._requests += 1
        self._roots[root] = count = self._roots[root] + 1
        return (count - 1) / (self._requests + 16)


def _cap(candidates: Candidates, slack: int) -> float:
    members = candidates.members
    return LOAD_FACTOR * sum([member.load for member in members]) / len(members) + slack


def _ranked(members: Sequence[Member], key: int) -> list[Member]:
    key = key & _MASK | 1
    return sorted(members, key=lambda member: member.salt * key & _MASK, reverse=True)


def _first(members: Sequence[Member], key: int) -> Member:
    key = key >> 32 & _MASK | 1
    scores = [member.salt * key & _MASK for member in members]
    return members[scores.index(max(scores))]
