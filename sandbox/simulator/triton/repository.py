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
    counts_steps: bool  # all but the LLM API's do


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


def example() -> dict[str, str]:
    """The files of a repository with just what `read` looks at, by path."""
    templates = {"text_input": False, "max_tokens": False, "stream": True}
    llmapi = {"text_input": False, "sampling_param_max_tokens": True, "streaming": True}
    models = {
        "ensemble": ("tensorrtllm", templates, True),
        "tensorrt_llm_bls": ("python", templates, False),
        "tensorrt_llm": ("python", llmapi, True),
    }
    return {f"{name}/config.pbtxt": _config(*model) for name, model in models.items()}


def _config(backend: str, optional: dict[str, bool], decoupled: bool) -> str:
    inputs = ",\n".join(
        f'  {{ name: "{name}" optional: {str(may).lower()} }}' for name, may in optional.items()
    )
    return (
        f'backend: "{backend}"\nmodel_transaction_policy {{ decoupled: {decoupled} }}\ninput [\n{inputs}\n]\n'
    )
