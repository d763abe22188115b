"""What `tandem import` knows of one engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tandem.importing.values import Flag, Rule


@dataclass(frozen=True)
class Reader:
    engine: str  # as in spec.engine.type
    programs: Sequence[tuple[str, str]]  # the last two words before its arguments; "" is any word
    image: str  # a part of its images' names
    has_entrypoint: bool  # those images start it by themselves
    rules: Mapping[str, Rule]  # in the order in which they apply
    role_of: Callable[[Flag], str | None] = lambda _: None  # the side of a pair that a flag makes it
    gpu_flag: str = ""  # if it has one, it runs on the CPU without it
    host_variables: Sequence[str] = ()
