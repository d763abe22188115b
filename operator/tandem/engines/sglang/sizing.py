"""How SGLang spends a pool's memory."""

import contextlib
import json
import re
from typing import Any, Final

from tandem.api.names import Role
from tandem.api.service import Service
from tandem.engines.sglang.flags import FLAGS
from tandem.engines.sizing import Sizing

_USUAL_FRACTION: Final = 0.88  # it works out its own from the GPU and the batch
_MOVES_WEIGHTS: Final = "--(offload-|kt-|torchao-|modelopt-|quantize-|load-format)"
_READ_AS_THEY_ARE: Final = ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "modelopt_fp4")


def sizing(service: Service, role: Role) -> Sizing:
    model, shape, kv = service.spec.model, service.pool(role).parallelism, service.spec.kv.dtype or ""
    words, fraction = FLAGS.with_users((), service, role), service.gpu(role).memory_fraction
    overrides: Any = None
    with contextlib.suppress(ValueError, RecursionError):
        overrides = json.loads(FLAGS.value(words, "--json-model-override-args") or "{}")
    longer = any(each.name == "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN" for each in service.env(role))
    offloaded = FLAGS.value(words, "--cpu-offload-gb") or ""
    moves = any(re.match(_MOVES_WEIGHTS, FLAGS.name(word) or "") for word in words)
    moves = moves or model.quantization not in (None, "fp8", *_READ_AS_THEY_ARE)
    return Sizing(
        # Each attention group holds the attention layers and a cache of its own.
        tensor=shape.tensor // shape.attention_data,
        data=shape.attention_data,
        copies=shape.data,
        pipeline=shape.pipeline,
        expert=shape.expert,
        fraction=fraction or _USUAL_FRACTION,
        length=model.length,
        dtype_bytes=4 if model.dtype in ("float32", "float") else 2,
        quantized_bytes=1 if model.quantization == "fp8" else None,
        kv_bytes=0.5 if "fp4" in kv else 1 if "8" in kv else None,
        offloaded=int(offloaded) << 30 if offloaded.isdecimal() and len(offloaded) < 7 else 0,
        overflow="unknown" if moves or not isinstance(overrides, dict) else "nowhere",
        overrides=overrides if isinstance(overrides, dict) else {},
        any_length=longer or not isinstance(overrides, dict),
        certain=False,  # it starts with a cache that is too small for the longest request
    )
