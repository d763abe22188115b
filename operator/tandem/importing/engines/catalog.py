"""The engines whose command lines can be imported."""

from typing import Final

from tandem.api.spec import EngineSpec
from tandem.engines.catalog import ENGINES
from tandem.importing.engines import llamacpp, sglang, vllm

READERS: Final = {each.engine: each for each in (vllm.READER, sglang.READER, llamacpp.READER)}
DEFAULT: Final = EngineSpec().type
TITLES: Final = " or ".join(ENGINES[name].title for name in READERS)
