"""The prompts of the offload trial, and the verdict on what came of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Final

ANSWER_TOKENS: Final = 8
_LONGEST_PROMPT: Final = 4096
_LONGEST_FILLER: Final = 16384
_COMMON_TOKENS: Final = range(256, 1000)  # in every vocabulary, and clear of the special tokens at its ends
_PERIOD: Final = 40
_TAIL: Final = 4


@dataclass(frozen=True)
class Answer:
    text: str
    seconds: float  # to the first token


@dataclass(frozen=True)
class Trial:
    tokens: int
    cold: Answer
    device: Answer
    tier: Answer
    loaded_tokens: int | None  # that the last answer took from the tier, where the engine counts them
    stored_events: int | None  # None where events are off

    @property
    def same_text(self) -> bool:
        return self.cold.text == self.device.text == self.tier.text


def prompt(random: Random, block_size: int, max_length: int) -> list[int]:
    """Whole blocks and a few tokens more. Empty if no block fits.

    It repeats a random run of tokens. A model reliably continues the run, but only if the cache is intact.
    """
    blocks = (min(max_length, max(_LONGEST_PROMPT, 2 * block_size)) - ANSWER_TOKENS - _TAIL) // block_size
    run = random.sample(_COMMON_TOKENS, _PERIOD)
    return [run[index % _PERIOD] for index in range(blocks * block_size + _TAIL)] if blocks > 0 else []


def fillers(random: Random, device_tokens: int, block_size: int, max_length: int) -> Iterator[list[int]]:
    """Prompts whose whole blocks take the place of all that the device holds."""
    length = max((min(max_length, _LONGEST_FILLER) - 2) // block_size, 1) * block_size
    for _ in range(-(-device_tokens // length)):
        yield random.choices(_COMMON_TOKENS, k=length + 1)


def fault(trial: Trial) -> str:
    """Why the tier failed. Empty if it did not."""
    if trial.loaded_tokens is None:
        return "the engine does not count what it loads from the tier, so only the times can tell"
    if trial.loaded_tokens < trial.tokens // 2:
        return (
            f"only {trial.loaded_tokens} of {trial.tokens} tokens came back from the tier; "
            "it may be smaller than the device's cache, or busy with other requests"
        )
    # Rounding can make a cold answer differ from a cached one, so either may be the reference.
    if trial.tier.text not in (trial.cold.text, trial.device.text):
        return f"the text from the tier is {trial.tier.text!r}, and from the device {trial.device.text!r}"
    if trial.stored_events == 0:
        return "kv.events is on, and no BlockStored event for the CPU arrived under its topic"
    return ""
