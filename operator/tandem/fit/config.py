"""Reads a model's description, and remembers which keys were read, so that the rest can be examined."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from typing import Any, Final

Json = Mapping[str, Any]

MAX_LAYERS: Final = 1000
_TEXT_MODELS: Final = ("thinker_config", "text_config", "llm_config", "language_config")
# What a multimodal model may state once for all its parts.
_INHERITED: Final = (
    *("dtype", "torch_dtype", "quantization_config", "compression_config", "quantization"),
    *("tie_word_embeddings", "max_position_embeddings", "rope_scaling", "rope_parameters", "model_type"),
)
SAME_AS: Final = {
    "llava": "llama",
    "paligemma": "gemma",
    "gemma4_unified": "gemma4",
    "deepseek_ref": "deepseek_v4",
    "inkling": "inkling_model",
    "inkling_mm_model": "inkling_model",
    "mimo_v2": "mimo_v2_flash",
}
COLUMNS: Final = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("intermediate_size", "vocab_size", "max_position_embeddings"),
)


class Unusable(Exception):
    """A model that is not understood. The message continues "The model is not understood, as"."""


@dataclass(frozen=True)
class Config:
    stated: Json
    family: str = ""
    defaults: Json = field(default_factory=dict)
    nested: bool = False  # only these are saved without the keys that have their default
    layer: int | None = None  # whose entry to take, where a count is a list
    _prefix: str = ""
    _read: set[str] = field(default_factory=set)

    def get(self, *keys: str) -> Any:
        """The first of these synonyms that is stated. A null is stated too, and turns the default off."""
        self._read.update(self._prefix + key for key in keys)
        source = self.stated if any(key in self.stated for key in keys) else self.defaults
        return next((source[key] for key in keys if source.get(key) is not None), None)

    def count(self, *keys: str) -> int:
        """0 if there is none."""
        value = self.get(*keys)
        if isinstance(value, list) and self.layer is not None and self.layer < len(value):
            value = value[self.layer]
        if value in (None, "auto"):
            return 0
        if not isinstance(value, int | float) or not -1 <= value < 2**40:
            raise Unusable(f"its {self._name(keys)} is not a count")
        return max(0, int(value))

    def need(self, *keys: str) -> int:
        if not (value := self.count(*keys)):
            raise Unusable(f"it does not state {self._name(keys)}")
        return value

    def roughly(self, *keys: str, scale: int = 1) -> int:
        """For estimates: the mean of a list, and 0 for anything else that is no count."""
        value = self.get(*keys)
        values = value if isinstance(value, list) else [value]
        counts = [each for each in values if isinstance(each, int | float) and 0 < each < 2**40]
        return int(scale * sum(counts) / len(counts)) if counts else 0

    def sequence(self, *keys: str, least: int = 0) -> list[Any] | None:
        """A list, or a string's letters. Lists by layer may go on past the last, for draft layers."""
        value = self.get(*keys)
        if value is None:
            return None
        if not isinstance(value, list | str) or len(value) < least:
            raise Unusable(f"its {self._name(keys)} is not a list of its layers")
        return list(value)

    def section(self, key: str) -> "Config":
        """An object inside. Its keys count as unread until they are read."""
        if inner := mapping(self.stated.get(key)):
            self._read.add(f"{self._prefix}{key}.")
        return replace(self, stated=inner, defaults={}, _prefix=f"{self._prefix}{key}.")

    def at(self, layer: int) -> "Config":
        """As one layer sees it."""
        return replace(self, layer=layer)

    def skip(self, *keys: str) -> None:
        """Marks keys that add nothing to those that were read."""
        self.get(*keys)

    def unread(self) -> Iterator[tuple[str, Any]]:
        for key, value in {**self.defaults, **self.stated}.items():
            if f"{self._prefix}{key}." in self._read:
                yield from self.section(key).unread()
            elif self._prefix + key not in self._read:
                yield self._prefix + key, value

    def _name(self, keys: tuple[str, ...]) -> str:
        return self._prefix + next((key for key in keys if key in self.stated), keys[0])


def mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def merged(base: Json, over: Json) -> dict[str, Any]:
    """Two levels deep, as far as a nested text model's settings."""
    inner = {
        key: {**mapping(base.get(key)), **value} for key, value in over.items() if isinstance(value, dict)
    }
    return {**base, **over, **inner}


def text_model(config: Json) -> Config:
    """The part of a config.json that keeps a cache, with its architecture's defaults."""
    nested = any(mapping(config.get(key)) for key in _TEXT_MODELS)
    for key in _TEXT_MODELS:
        if inner := mapping(config.get(key)):
            outer = {name: config[name] for name in _INHERITED if config.get(name) is not None}
            config = outer | {name: value for name, value in inner.items() if value or name not in outer}
    family = str(config.get("model_type") or "").removesuffix("_text")
    family = SAME_AS.get(family, family)
    return Config(config, family, architectures().get(family, {}), nested)


@cache
def architectures() -> dict[str, Json]:
    """The defaults of each known architecture."""
    table: dict[str, Json] = {}
    for line in files(__package__).joinpath("defaults.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            family, *words = line.split()
            pairs = [*zip(COLUMNS, words, strict=False), *(each.split("=") for each in words[len(COLUMNS) :])]
            table[family] = {key: json.loads(value) for key, value in pairs if value != "-"}
    return table
