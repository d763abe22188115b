"""The template keys and combinations that the back end would refuse, or pass over in silence."""

from collections.abc import Iterator
from itertools import islice
from typing import Final

from tandem.api.faults import MAX_FAULTS_PER_LIST, Fault, warning
from tandem.api.parse import suggest
from tandem.api.service import Service
from tandem.engines.triton import templates
from tandem.engines.triton.repository import (
    COMMON,
    DRAFT,
    ENCODERS,
    MAIN,
    PAIR,
    PHASES,
    Repository,
    draft_engine,
    settings,
    world_size,
)
from tandem.engines.triton.templates import KEYS, text

_BASE: Final = "spec.engine.triton.parameters"
_LOOKAHEAD: Final = ("lookahead_window_size", "lookahead_ngram_size", "lookahead_verification_set_size")
_MODES: Final = dict.fromkeys(_LOOKAHEAD, "lookahead") | {
    "medusa_choices": "medusa",
    "eagle_choices": "eagle",
}
_OWNED: Final = {
    "tokenizer_dir": "use spec.engine.triton.tokenizer",
    "kv_cache_host_memory_bytes": "use spec.kv.offload.cpu, which the pod's memory follows",
    "participant_ids": "remove it: spec.engine.triton.disaggregated numbers the ranks",
    "num_nodes": "remove it: a replica is one pod",
    **dict.fromkeys(
        (
            "tensorrt_llm_model_name",
            "multimodal_encoders_name",
            "context_model_name",
            "generation_model_name",
        ),
        "remove it: it follows from the models that there are",
    ),
    "tensorrt_llm_draft_model_name": "use spec.engine.speculative, with the method draft",
}
_ABSENT: Final = {
    DRAFT: "set spec.engine.speculative, with the method draft",
    **dict.fromkeys((*PHASES, PAIR), "set spec.engine.triton.disaggregated to true"),
}


def faults(service: Service) -> Iterator[Fault]:
    if settings(service).repository != "templates":
        return
    repository = Repository(service)
    found = list(islice(_keys(repository), MAX_FAULTS_PER_LIST))
    yield from found
    if not found:  # what follows reads the values
        for rule in (_agreement, _pipelines, _executors, _gpus):
            yield from rule(repository)


def _path(repository: Repository, model: str, key: str) -> str:
    """Where a key was stated, or would be."""
    own = settings(repository.service).parameters.get(model, {})
    return f"{_BASE}.{MAIN if model in PHASES and key not in own else model}.{key}"


def _keys(repository: Repository) -> Iterator[Fault]:
    models = repository.models | {MAIN: templates.EXECUTOR}
    for model, values in settings(repository.service).parameters.items():
        if model not in models:
            fix = _ABSENT.get(model) or suggest(model, (*models, ENCODERS))
            yield Fault(f"{_BASE}.{model}", "is no model of this repository", fix)
            continue
        kinds, fields = KEYS[models[model]], repository.fields(model)
        for key, value in values.items():
            path, (derived, field) = f"{_BASE}.{model}.{key}", fields.get(key, (None, ""))
            if key not in kinds:
                holders = [name for name, template in models.items() if key in KEYS[template]]
                fix = f"it is a key of {holders[0]}" if holders else suggest(key, tuple(kinds))
                yield Fault(path, f"is not a key of {model}'s template", fix)
            elif key in _OWNED:
                yield Fault(path, "may not be set in parameters", _OWNED[key])
            elif derived is not None:
                yield Fault(path, f"is stated by {field} too", "keep one of them")
            elif key == "batching_strategy" and text(value).lower() == "v1":
                yield Fault(path, "TensorRT-LLM has dropped static batching", "remove the key")
            elif not kinds[key].takes(text(value, kinds[key])):
                yield Fault(path, "has a value that the back end does not take", kinds[key].advice)


def _agreement(repository: Repository) -> Iterator[Fault]:
    for key in COMMON:
        stated = {
            model: each[key] for model in repository.models if key in (each := repository.stated(model))
        }
        if len(set(stated.values())) > 1:
            reason = f"differs between {' and '.join(stated)}, which call each other"
            yield Fault(_path(repository, list(stated)[-1], key), reason, "state it once, and all get it")


def _pipelines(repository: Repository) -> Iterator[Fault]:
    service, models = repository.service, repository.models
    triton, main = settings(service), repository.executors[0]
    if triton.disaggregated and draft_engine(service):
        reason = "the model that pairs both phases drives no draft"
        yield Fault("spec.engine.speculative.method", reason, "remove it, or engine.triton.disaggregated")
    if ENCODERS in models and "multimodal_model_path" not in repository.values(ENCODERS):
        reason = "is required, and names the vision engine's folder"
        yield Fault(f"{_BASE}.{ENCODERS}.multimodal_model_path", reason, templates.PATH.advice)
    if triton.frontend == "openai" and DRAFT in models:
        reason = "the OpenAI front end sends no num_draft_tokens, so the draft would stay idle"
        yield Fault("spec.engine.speculative.method", reason, "remove it, or use the kserve front end")
    elif triton.frontend == "openai" and repository.values(main)["decoupled_mode"] == "false":
        holder = next(model for model in models if "decoupled_mode" in repository.stated(model))
        reason = "is false, so the OpenAI front end could stream no answer"
        yield Fault(_path(repository, holder, "decoupled_mode"), reason, "remove the key")
    if DRAFT in models and repository.values(MAIN).get("enable_kv_cache_reuse") == "false":
        reason = "with a draft, the target would compute the whole sequence again at each step"
        stated = service.spec.kv.prefix_caching is False
        path = "spec.kv.prefixCaching" if stated else f"{_BASE}.{MAIN}.enable_kv_cache_reuse"
        yield Fault(path, reason, "set it to true")


def _executors(repository: Repository) -> Iterator[Fault]:
    backend = repository.service.spec.engine.structured_output
    if backend not in (None, "xgrammar"):
        yield Fault("spec.engine.structuredOutput", f"prebuilt engines do not have {backend}", "use xgrammar")
    for model in repository.executors:
        for key, reason, fix in _combinations(model, repository.values(model)):
            yield Fault(_path(repository, model, key), reason, fix)
        if repository.values(model).get("speculative_decoding_fast_logits") == "true":
            path = _path(repository, model, "speculative_decoding_fast_logits")
            yield warning(path, "has no effect, since draft and target are not ranks of one job", "remove it")


def _combinations(model: str, values: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    mode, python = values.get("decoding_mode"), values["triton_backend"] == "python"
    if values.get("batch_scheduler_policy") == "max_utilization" and "encoder_engine_dir" in values:
        reason = "max_utilization cannot pause a request of an encoder-decoder model"
        yield "batch_scheduler_policy", reason, "use guaranteed_no_evict"
    for key in _LOOKAHEAD:
        if mode == "lookahead" and key not in values:
            yield key, "is required for lookahead decoding", "state a size that the engine was built for"
    for key, needed in _MODES.items():
        if key in values and mode != needed:
            yield (
                key,
                f"is read only for {needed} decoding",
                f"set spec.engine.speculative.method to {needed}",
            )
    if values.get("guided_decoding_backend") and not python and "xgrammar_tokenizer_info_path" not in values:
        reason = "is required for guided decoding, which would stay off without it"
        yield "xgrammar_tokenizer_info_path", reason, "name the tokenizer's info file"
    if python and model in PHASES:
        yield "triton_backend", "only the C++ back end hands KV from context to generation", "remove the key"


def _gpus(repository: Repository) -> Iterator[Fault]:
    service, devices = repository.service, repository.devices()
    size, count = world_size(service), service.gpu_count("decode")
    for model, ids in devices.items():
        path = _path(repository, model, "gpu_device_ids")
        if len(set(ids)) < len(ids):
            yield Fault(path, "names a GPU twice", "give each rank its own")
        elif model == MAIN and len(ids) != size:
            reason = f"names {len(ids)} GPUs, and tensor x pipeline is {size}"
            yield Fault(path, reason, "name one for each rank, or remove the key")
    if PHASES[0] in devices and set(devices[PHASES[0]]) & set(devices[PHASES[1]]):
        path = _path(repository, PHASES[1], "gpu_device_ids")
        yield Fault(path, "gives both phases the same GPU", "name other GPUs, or remove the key")
    needed, path = 1 + max(map(max, devices.values())), service.gpu_path("decode", "count")
    if size <= count < needed:  # fewer than size are refused for every engine
        yield Fault(path, f"is {count}, and the repository's engines use {needed} GPUs", f"write {needed}")
    elif count > needed:
        reason = f"is {count}, and the repository's engines use {needed} GPUs"
        yield warning(path, reason, "set spec.decode.parallelism to what the engine was built for")
