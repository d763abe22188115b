"""Fills the templates. Every value goes in as JSON, so users' text stays text."""

import json
import re
from functools import cache
from typing import Any, Final

import jinja2
import yaml

from tandem import bundle, state
from tandem.api import names

Object = dict[str, Any]

_LOADER: Final = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# YAML folds or refuses these where JSON leaves them bare. It also refuses JSON's surrogate pairs.
_UNSAFE: Final = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def _as_json(value: object) -> str:
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(bundle.folder("templates")),
        undefined=jinja2.StrictUndefined,
        finalize=_as_json,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals |= {"names": names, "state": state}
    return environment


def fill(template: str, /, **values: object) -> Object:
    filled: Object = yaml.load(_environment().get_template(f"{template}.yaml.j2").render(values), _LOADER)
    return filled
