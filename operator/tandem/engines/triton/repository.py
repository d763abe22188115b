"""The models of a repository that is made from the image's templates, and the value of each key."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from tandem.api.service import Service
from tandem.api.triton import Triton
from tandem.engines import host
from tandem.engines.triton import templates
from tandem.engines.triton.templates import KEYS, PATH, text

MAIN: Final = "tensorrt_llm"
DRAFT: Final = "tensorrt_llm_draft"
ENCODERS: Final = "multimodal_encoders"
PHASES: Final = ("context", "generation")
PAIR: Final = "disaggregated_serving_bls"
# The models pass tensors to each other, so a value that one of them states holds for all.
COMMON: Final = (
    *("triton_max_batch_size", "decoupled_mode", "logits_datatype", "multimodal_model_path"),
    *("prompt_embedding_table_data_type", "encoder_input_features_data_type"),
)
DECODING_MODES: Final = ("medusa", "eagle", "lookahead")
MAX_RANKS: Final = 64

_BATCH: Final = 64
_BLS_INSTANCES: Final = 16  # each instance of a BLS model is a process, and holds one request


def settings(service: Service) -> Triton:
    return service.spec.engine.triton or Triton()


def world_size(service: Service) -> int:
    """Of one engine. A spec with more is refused, but its pod is still made for the other checks."""
    return min(service.spec.decode.parallelism.gpus, MAX_RANKS)


def tokenizer(service: Service) -> str | None:
    uri = settings(service).tokenizer
    return service.locate(uri).location if uri else None


def draft_engine(service: Service) -> str | None:
    speculative = service.spec.engine.speculative
    if speculative and speculative.method == "draft" and speculative.model:
        return service.locate(speculative.model).location
    return None


@dataclass(frozen=True)
class Repository:
    service: Service

    @property
    def models(self) -> dict[str, str]:
        """Each model's template."""
        triton = settings(self.service)
        models = {
            "preprocessing": templates.PREPROCESSING,
            "postprocessing": templates.POSTPROCESSING,
            "ensemble": templates.ENSEMBLE,
        }
        if triton.disaggregated:
            return models | dict.fromkeys(PHASES, templates.EXECUTOR) | {PAIR: templates.DISAGGREGATED}
        models |= {MAIN: templates.EXECUTOR, "tensorrt_llm_bls": templates.BLS}
        if draft_engine(self.service):
            models[DRAFT] = templates.EXECUTOR
        if ENCODERS in triton.parameters:
            models |= {ENCODERS: templates.ENCODERS, "ensemble": templates.MULTIMODAL_ENSEMBLE}
        return models

    @property
    def executors(self) -> list[str]:
        return [name for name, template in self.models.items() if template == templates.EXECUTOR]

    def stated(self, model: str) -> dict[str, str]:
        """What `parameters` says. Both phases take what it says of tensorrt_llm."""
        parameters, kinds = settings(self.service).parameters, KEYS[self.models[model]]
        values = (parameters.get(MAIN, {}) if model in PHASES else {}) | parameters.get(model, {})
        return {key: self.as_text(value, kinds[key]) for key, value in values.items() if key in kinds}

    def as_text(self, value: object, kind: templates.ValueType) -> str:
        word = text(value, kind)
        return posixpath.join(self.service.source.location, word) if kind is PATH and word else word

    def fields(self, model: str) -> dict[str, tuple[object, str]]:
        """The value that a field gives a key, and that field. None where the field is not set."""
        service, batching = self.service, self.service.spec.decode.batching
        spec = service.spec
        fields: dict[str, tuple[object, str]] = {
            "triton_max_batch_size": (batching.max_sequences, "batching.maxSequences")
        }
        if model == DRAFT:
            return fields | {"engine_dir": (draft_engine(service), "spec.engine.speculative.model")}
        if model not in (MAIN, *PHASES):
            return fields
        method = spec.engine.speculative and spec.engine.speculative.method
        return fields | {
            "enable_kv_cache_reuse": (spec.kv.prefix_caching, "spec.kv.prefixCaching"),
            "enable_chunked_context": (batching.chunked_prefill, "batching.chunkedPrefill"),
            "kv_cache_free_gpu_mem_fraction": (self._fraction(None), "gpu.memoryFraction"),
            "guided_decoding_backend": (spec.engine.structured_output, "spec.engine.structuredOutput"),
            "decoding_mode": (method if method in DECODING_MODES else None, "spec.engine.speculative.method"),
        }

    def values(self, model: str) -> dict[str, str]:
        """All that is filled in. A quoted key that is left out keeps the back end's default."""
        common = {key: value for each in self.models for key, value in self.stated(each).items()}
        layers: list[Mapping[str, object]] = [
            self._defaults(model),
            {key: common.get(key) for key in COMMON},
            self.stated(model),
            {key: value for key, (value, _) in self.fields(model).items()},
        ]
        values = {key: text(value) for layer in layers for key, value in layer.items() if value is not None}
        if model in self.executors and values["triton_backend"] != "python":
            values.pop("tokenizer_dir", None)  # only the Python back end reads it
        return {key: value for key, value in values.items() if key in KEYS[self.models[model]]}

    def devices(self) -> dict[str, list[int]]:
        """The GPUs of each engine, one per rank. A draft shares its target's, and each phase has its own."""
        size, found = world_size(self.service), dict[str, list[int]]()
        for model in self.executors:
            stated, first = self.stated(model).get("gpu_device_ids", ""), 0
            if model in PHASES:
                first = max((max(ids) + 1 for ids in found.values()), default=0)
            readable = KEYS[templates.EXECUTOR]["gpu_device_ids"].takes(stated)
            found[model] = list(map(int, stated.split(",")) if readable else range(first, first + size))
        return found

    def plan(self) -> dict[str, object]:
        """What `tandem prepare` is given. The served name is one more ensemble."""
        entries: dict[str, dict[str, object]] = {
            name: {"template": template, "values": self.values(name), "stated": sorted(self.stated(name))}
            for name, template in self.models.items()
        }
        if PAIR in entries:
            entries["ensemble"]["calls"] = {MAIN: PAIR}
        return {self.service.served_name: entries["ensemble"], **entries}

    def _fraction(self, usual: float | None) -> float | None:
        """A draft and its target each take half."""
        fraction = self.service.gpu("decode").memory_fraction or usual
        return round(fraction / 2, 4) if fraction and DRAFT in self.models else fraction

    def _defaults(self, model: str) -> dict[str, object]:
        service, drafted = self.service, DRAFT in self.models
        main = self.stated(self.executors[0])
        crossed = "encoder_engine_dir" in main
        defaults: dict[str, object] = {
            "triton_max_batch_size": _BATCH,
            "max_queue_delay_microseconds": 0,
            "max_queue_size": 0,
            # The script that drives a draft cannot stream, and feeds each answer back whole.
            "decoupled_mode": not drafted,
            "exclude_input_in_output": not drafted,
            "logits_datatype": "TYPE_FP32",
            "encoder_input_features_data_type": "TYPE_FP16",
            "prompt_embedding_table_data_type": "TYPE_FP16",
            "tokenizer_dir": tokenizer(service),
            "hf_model_path": tokenizer(service),
            "preprocessing_instance_count": 1,
            "postprocessing_instance_count": 1,
            "bls_instance_count": _BLS_INSTANCES,
            "disaggregated_serving_bls_count": _BLS_INSTANCES,
            "triton_backend": "tensorrtllm",
            "batching_strategy": "inflight_fused_batching",
            "kv_cache_free_gpu_mem_fraction": self._fraction(0.8) if drafted else None,
            "cross_kv_cache_fraction": 0.5 if crossed else None,
            "enable_kv_cache_reuse": False if crossed or ENCODERS in self.models else None,
            "tensorrt_llm_model_name": MAIN,
            "tensorrt_llm_draft_model_name": DRAFT if drafted else None,
            "multimodal_encoders_name": ENCODERS if ENCODERS in self.models else None,
            "context_model_name": PHASES[0],
            "generation_model_name": PHASES[1],
        }
        if model in self.executors:
            return defaults | {"engine_dir": service.source.location} | self._ranks(model)
        if ENCODERS in self.models:  # preprocessing reads the engine's settings only for images
            defaults["engine_dir"] = main.get("engine_dir", service.source.location)
        return defaults

    def _ranks(self, model: str) -> dict[str, object]:
        devices, tier = self.devices(), host.tier_per_gpu(self.service, "decode")
        if model not in PHASES:
            return {"kv_cache_host_memory_bytes": tier if tier and model == MAIN else None}
        context, generation = (len(devices[phase]) for phase in PHASES)
        first = 1 if model == PHASES[0] else 1 + context  # rank 0 orchestrates
        tier = tier * world_size(self.service) // (context + generation)
        return {
            "gpu_device_ids": ",".join(map(str, devices[model])),
            "participant_ids": ",".join(map(str, range(first, first + len(devices[model])))),
            "kv_cache_host_memory_bytes": tier or None,
        }
