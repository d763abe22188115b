"""Measured times as a function of a size, such as a prompt's tokens or a batch's requests. No I/O."""

from collections.abc import Sequence

Point = tuple[float, float]  # a size, and the seconds that it took


def seconds_at(points: Sequence[Point], size: float) -> float:
    """Between `points`, which are in order of size. Beyond them it is the nearest one's, and 0 with none."""
    if not points:
        return 0.0
    lower = points[0]
    for upper in points:
        if size <= upper[0]:
            if upper[0] <= lower[0]:
                return upper[1]
            return lower[1] + (upper[1] - lower[1]) * (size - lower[0]) / (upper[0] - lower[0])
        lower = upper
    return lower[1]
