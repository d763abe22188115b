"""Finds the folders that the wheel holds inside the package, and a checkout at its root."""

from pathlib import Path
from typing import Literal


def folder(name: Literal["templates", "crds"]) -> Path:
    package = Path(__file__).resolve().parent
    packed = package / name
    return packed if packed.is_dir() else package.parents[1] / name
