"""A service's vLLM version, as numbers to compare."""

import re

from tandem.api.service import Service


def release(service: Service) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall("[0-9]+", service.engine_version)[:3])
