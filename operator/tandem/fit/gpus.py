"""A GPU's memory, from the name in its product label or MIG resource."""

import re
from typing import Final

# As sold, in GiB. A card has slightly less, so this errs towards letting a model pass. The first match wins.
_MEMORY: Final = {
    "H100-NVL": 94,
    "H100": 80,
    "H800": 80,
    "H200": 141,
    "H20-3E": 141,
    "H20": 96,
    "GB200": 192,
    "B200": 192,
    "GB300": 288,
    "B300": 288,
    "L40S": 48,
    "L40": 48,
    "L20": 48,
    "L4": 24,
    "A40": 48,
    "A30": 24,
    "A10G": 24,
    "A10": 24,
    "T4": 16,
    "RTX-A6000": 48,
    "RTX-6000-ADA": 48,
    "RTX-PRO-6000": 96,
    "RTX-5090": 32,
    "RTX-4090": 24,
    "RTX-3090": 24,
    "MI210": 64,
    "MI300X": 192,
    "MI325X": 256,
    "MI350X": 288,
    "MI355X": 288,
}


def memory(product: str | None, resource: str | None = None) -> int | None:
    name = re.sub("[_ ]", "-", product or "").upper()
    if mig := re.search(r"MIG-[0-9]G\.([0-9]{1,3})GB", f"{(resource or '').upper()} {name}"):
        return int(mig[1]) << 30
    if "GH200" in name:  # the size in its name is the host's memory
        return None
    if stated := re.search(r"\b([0-9]{1,3})GB\b", name):
        return int(stated[1]) << 30
    return next((size << 30 for card, size in _MEMORY.items() if re.search(rf"\b{card}\b", name)), None)
