"""Writes objects as YAML that kubectl reads back the same."""

import json
import re
import sys
from collections.abc import Iterable

import yaml

from tandem.kube.objects import Object


def print_yaml(objects: Iterable[Object]) -> None:
    # Through JSON, so that no value is shared and written as a YAML alias.
    plain = (json.loads(json.dumps(each)) for each in objects)
    yaml.dump_all(plain, sys.stdout, _Dumper, sort_keys=False, width=1 << 20)


class _Dumper(yaml.SafeDumper):
    """Also quotes what only kubectl's YAML reader would take for a number or a boolean: 1e5, 09, 0o7, y."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^([-+.]*[0-9][-+._0-9a-fA-FoOxX]*|[yYnN])$"),
    list("-+.0123456789yYnN"),
)
