"""Rules that hold for every engine, grouped by the field that they check.

A rule is a small function that is named for what it requires, and yields every fault that it finds.
"""

from collections.abc import Callable, Iterator
from typing import Final

from tandem.api.faults import Fault
from tandem.api.rules import expose, kv, model, process, resources, rollout, serving, tenancy, topology
from tandem.api.service import Service

Rule = Callable[[Service], Iterator[Fault]]

RULES: Final[tuple[Rule, ...]] = (
    *model.RULES,
    *process.RULES,
    *kv.RULES,
    *resources.RULES,
    *topology.RULES,
    *serving.RULES,
    *expose.RULES,
    *rollout.RULES,
    *tenancy.RULES,
)
