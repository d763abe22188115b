"""Makes the model repository at a pod's start, from a copy of the image's templates. See `tandem prepare`."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

TEMPLATES: Final = "all_models"
REPOSITORY: Final = "repository"

_CONFIG: Final = "config.pbtxt"
_KEY: Final = re.compile(r'(")?\$\{(\w+)\}')
_OWN_NAME: Final = re.compile(r'^name: *"[^"]*"', re.MULTILINE)


def prepare(plan: str, folder: Path) -> None:
    """Raises ValueError where the image's templates are not the ones that the plan is for."""
    repository = folder / REPOSITORY
    shutil.rmtree(repository, ignore_errors=True)  # a pod's init containers can run again
    for name, model in json.loads(plan).items():
        source = folder / TEMPLATES / model["template"]
        if not (source / _CONFIG).is_file():
            raise ValueError(f"the image has no template {model['template']}; use another engine.version")
        config = filled((source / _CONFIG).read_text(), name, model)
        target = shutil.copytree(source, repository / name, copy_function=shutil.copyfile)
        (target / _CONFIG).write_text(config)
        (target / "1").mkdir(exist_ok=True)  # Triton loads no model without a version


def filled(template: str, name: str, model: Mapping[str, Any]) -> str:
    values, lines = model["values"], [line for line in template.splitlines() if line.lstrip()[:1] != "#"]
    found = _KEY.findall("\n".join(lines))
    if unknown := set(model["stated"]) - {key for _, key in found}:
        path = f"spec.engine.triton.parameters.{name}.{min(unknown)}"
        raise ValueError(f"{path}: the template in this image has no such key; remove it")
    if missing := {key for quote, key in found if not quote} - values.keys():
        reason = f"the image's template for {name} needs {min(missing)}, which Tandem does not know"
        raise ValueError(f"{reason}; use an earlier engine.version, or a provided repository")

    def value(match: re.Match[str]) -> str:
        if match[2] not in values:
            return match[0]
        text: str = values[match[2]]
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"') if match[1] else text

    text = _OWN_NAME.sub(lambda _: f'name: "{name}"', template, count=1)
    for old, new in model.get("calls", {}).items():
        text = text.replace(f'model_name: "{old}"', f'model_name: "{new}"')
    return _KEY.sub(value, text)
