"""Azure's conversation trace, bent into a threefold ramp with a shift from long prompts to long answers."""

import csv
import gzip
import math
import random
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from sandbox.process import SandboxError

FILE = "azure-2023-conversation.csv.gz"
_SCATTER = 10.0  # seconds, so that the copies of a request do not come at once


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


def ramped(trace: Sequence[Request], seconds: float, copies: float, speed: float = 1) -> list[Request]:
    """The trace again and again, with `copies` of each request at first and three times as many at last.

    The ramp takes the middle half of the time. Meanwhile prompts go from twice their length to half of it,
    and answers from half to twice. A `speed` above 1 makes the trace's own swings come faster.
    """
    chance, span = random.Random(1), max(trace[-1].time, 1.0)
    requests: list[Request] = []
    for lap in range(math.ceil(seconds * speed / span)):
        for each in trace:
            time = (lap * span + each.time) / speed
            done = min(max(2 * time / seconds - 0.5, 0.0), 1.0)
            stretch = 2 ** (1 - 2 * done)
            sizes = max(round(each.prompt * stretch), 1), max(round(each.answer / stretch), 1)
            for _ in range(int(copies * (1 + 2 * done) / speed + chance.random())):
                requests.append(Request(time + chance.uniform(0, _SCATTER), *sizes))
    return sorted(each for each in requests if each.time < seconds)
