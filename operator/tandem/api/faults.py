"""What is wrong with a resource, where, and what to do about it."""

from dataclasses import dataclass
from typing import Final, Literal

Severity = Literal["error", "warning"]

# Of one kind, in one list. Suggesting a spelling takes milliseconds, and a list can be very long.
MAX_FAULTS_PER_LIST: Final = 50

# The reason and the fix for a value of the wrong type.
NOT_A_STRING: Final = ("must be a string", "put it in quotes")
NOT_AN_INTEGER: Final = ("must be a whole number", "write it without quotes or a fraction")
NOT_A_BOOLEAN: Final = ("must be true or false", "write it without quotes")
NOT_A_LIST: Final = ("must be a list", "write it as [a, b]")
NOT_A_MAPPING: Final = ("must be a mapping", "write it as {key: value}")


@dataclass(frozen=True)
class Fault:
    path: str  # such as spec.decode.args[2]
    reason: str
    fix: str
    severity: Severity = "error"

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}; {self.fix}"


def warning(path: str, reason: str, fix: str) -> Fault:
    return Fault(path, reason, fix, "warning")
