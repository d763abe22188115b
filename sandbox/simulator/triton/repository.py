"""What the simulator reads of a model repository: each model's inputs, and whether it is decoupled."""

import re
from dataclasses import dataclass
from pathlib import Path

_INPUTS = re.compile(r"^input ?:? ?\[(.*?)^\]", re.MULTILINE | re.DOTALL)
_INPUT = re.compile(r'\bname: "(\w+)"(.*?)(?=\bname: "|\Z)', re.DOTALL)


@dataclass(frozen=True)
class Model:
    inputs: frozenset[str]
    required: frozenset[str]
    decoupled: bool
    counts_steps: bool  # the C++ back end does


def read(folder: Path) -> dict[str, Model]:
    models = {config.parent.name: _model(config.read_text()) for config in folder.glob("*/config.pbtxt")}
    if not models:
        raise SystemExit(f"error: creating server: Internal - no model in {folder}")
    return models


def _model(config: str) -> Model:
    inputs = dict(_INPUT.findall("".join(_INPUTS.findall(config))))
    return Model(
        inputs=frozenset(inputs),
        required=frozenset(name for name, rest in inputs.items() if "optional: true" not in rest),
        decoupled=bool(re.search(r"decoupled: [Tt]rue", config)),
        counts_steps='backend: "tensorrtllm"' in config,
    )
