"""Azure's conversation trace, bent into a threefold ramp with a shift from long prompts to long answers."""

import csv
import gzip
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from sandbox.process import SandboxError

FILE = "azure-2023-conversation.csv.gz"


class Request(NamedTuple):
    time: float
    prompt: int  # tokens, as is the next
    answer: int


def read(path: Path) -> list[Request]:
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig", newline="") as file:
            rows = [
                (
                    datetime.fromisoformat(row["TIMESTAMP"]),
                    int(row["ContextTokens"]),
                    int(row["GeneratedTokens"]),
                )
                for row in csv.DictReader(file)
            ]
        return [Request((time - rows[0][0]).total_seconds(), prompt, answer) for time, prompt, answer in rows]
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        raise SandboxError(f"{path} is not a trace in Azure's format: {error!r}") from None


def ramped(trace: Sequence[Request], seconds: float, pace: float) -> list[Request]:
    """The trace again and again, from `pace` times its rate to three times that.

    The ramp takes the middle half of the time. Meanwhile prompts go from twice their length to half of it,
    and answers from half to twice.
    """
    gaps = [after.time - before.time for before, after in pairwise(trace)]
    requests: list[Request] = []
    time = 0.0
    while time < seconds:
        at = len(requests) % len(gaps)
        done = min(max(2 * time / seconds - 0.5, 0.0), 1.0)
        stretch = 2 ** (1 - 2 * done)
        requests.append(
            Request(
                time, max(round(trace[at].prompt * stretch), 1), max(round(trace[at].answer / stretch), 1)
            )
        )
        time += gaps[at] / (pace * (1 + 2 * done))
    return requests
