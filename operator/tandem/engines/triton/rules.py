"""What each form of Triton's repository cannot honour."""

import re
from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault
from tandem.api.rules import Rule
from tandem.api.service import Service
from tandem.engines import host
from tandem.engines.capabilities import refused
from tandem.engines.flags import arg_entries
from tandem.engines.triton import launch
from tandem.engines.triton.flags import BOTH, FLAGS, FRONT_END_ONLY, HISTORY
from tandem.engines.triton.repository import MAIN, MAX_RANKS, Repository, settings
from tandem.engines.trtllm import option_rules, options

BASE: Final = "spec.engine.triton"
_MODEL_NAME: Final = re.compile(r"[A-Za-z0-9][-A-Za-z0-9_.]{0,127}")


def there_is_one_pool(service: Service) -> Iterator[Fault]:
    if service.spec.prefill:
        fix = f"set engine.type to trtllm, or {BASE}.disaggregated for both phases in one pod"
        yield Fault("spec.prefill", "Triton moves no KV between pods", fix)


def the_ranks_have_the_gpus(service: Service) -> Iterator[Fault]:
    if (ranks := service.spec.decode.parallelism.gpus_per_pod) > MAX_RANKS:
        reason = f"needs {ranks} ranks in one pod, and {MAX_RANKS} is the most"
        yield Fault("spec.decode.parallelism", reason, "lower tensor or pipeline")
    # An orchestrator places the engines itself, and the templates' rules count their GPUs.
    if settings(service).repository != "templates" and not launch.orchestrates(service):
        yield from host.no_gpu_is_idle(service)


def fields_suit_the_form(service: Service) -> Iterator[Fault]:
    triton, form = settings(service), settings(service).repository
    wants_tokenizer = form == "templates" or triton.frontend == "openai"
    if form != "templates":
        rows = [(f"{BASE}.{key}", getattr(triton, key)) for key in ("parameters", "disaggregated")]
        reason, fix = f"fills no templates for repository {form}", "remove it, or set repository to templates"
        yield from refused("Triton", ((*row, reason) for row in rows), fix)
    if triton.tokenizer and not wants_tokenizer:
        yield Fault(f"{BASE}.tokenizer", f"repository {form} brings its own", "remove the field")
    elif wants_tokenizer and not triton.tokenizer and form != "llmapi":
        reason = "is required with templates, and with the OpenAI front end"
        yield Fault(f"{BASE}.tokenizer", reason, "write hf://org/name, or pvc://claim/path")


def the_llm_api_can_run_it(service: Service) -> Iterator[Fault]:
    if settings(service).repository != "llmapi":
        return
    owned = {"triton_config.max_batch_size": "use batching.maxSequences: this model batches by itself"}
    yield from option_rules.faults(service, launch.TRTLLM, owned, more="triton_config")
    for base, values in service.option_sets():
        if not isinstance(values.get("triton_config", {}), dict):
            yield Fault(f"{base}.triton_config", "must be a mapping", "write, say, {decoupled: false}")


def prebuilt_engines_are_as_built(service: Service) -> Iterator[Fault]:
    spec, pool, form = service.spec, service.spec.decode, settings(service).repository
    if form == "llmapi":
        return
    if service.source.hub:
        reason = f"Triton downloads nothing for repository {form}"
        yield Fault("spec.model.uri", reason, "write pvc://claim/path or file:///path")
    built: list[tuple[str, object]] = [
        ("spec.model.maxLength", spec.model.max_length),
        ("spec.kv.dtype", spec.kv.dtype),
        ("spec.kv.blockSize", spec.kv.block_size),
        ("spec.decode.batching.maxTokens", pool.batching.max_tokens),
        ("spec.decode.parallelism.expert", pool.parallelism.expert),
        ("spec.decode.parallelism.attentionData", pool.parallelism.attention_data > 1),
        *service.option_sets(),
    ]
    if form == "templates":
        if "trust_remote_code" in spec.model.model_fields_set and not spec.model.trust_remote_code:
            reason = "Triton's templates always run the code that comes with a tokenizer"
            yield Fault(
                "spec.model.trustRemoteCode", reason, "remove the field, and choose one that you trust"
            )
        yield from refused("Triton", ((*row, "takes this from how the engine was built") for row in built))
        return
    built += [
        ("spec.model.trustRemoteCode", spec.model.trust_remote_code),
        ("spec.engine.speculative", spec.engine.speculative),
        ("spec.engine.structuredOutput", spec.engine.structured_output),
        ("spec.kv.prefixCaching", spec.kv.prefix_caching is not None),
        (service.offload_path("decode", "cpu"), service.offload("decode")),
        (service.gpu_path("decode", "memoryFraction"), service.gpu("decode").memory_fraction),
        ("spec.decode.batching.chunkedPrefill", pool.batching.chunked_prefill is not None),
    ]
    yield from refused("Triton", ((*row, "takes this from the provided repository") for row in built))


def the_repository_has_the_speculative_method(service: Service) -> Iterator[Fault]:
    speculative, form = service.spec.engine.speculative, settings(service).repository
    if speculative is None:
        return
    method, path = speculative.method, "spec.engine.speculative.method"
    if form == "llmapi" and method not in options.METHODS:
        reason = f"{method} needs a prebuilt engine, and this runs a checkpoint on PyTorch"
        yield Fault(path, reason, f"use one of {', '.join(options.METHODS)}")
    elif form == "templates" and method in ("ngram", "eagle3", "mtp"):
        fix = "use draft, medusa, eagle or lookahead, or set repository to llmapi"
        yield Fault(path, f"no prebuilt engine speculates by {method}", fix)


def speculation_suits_a_prebuilt_engine(service: Service) -> Iterator[Fault]:
    speculative, base = service.spec.engine.speculative, "spec.engine.speculative"
    if speculative is None or settings(service).repository != "templates":
        return
    method, drafted = speculative.method, speculative.method == "draft"
    if method in ("medusa", "eagle") and speculative.model:
        yield Fault(f"{base}.model", f"the heads for {method} are built into the engine", "remove the field")
    elif drafted and speculative.model and service.locate(speculative.model).hub:
        yield Fault(f"{base}.model", "must be a prebuilt engine", "write pvc://claim/path or file:///path")
    if "tokens" in speculative.model_fields_set:
        source = "each request's num_draft_tokens" if drafted else "the engine's build and its parameters"
        yield Fault(f"{base}.tokens", f"Triton takes the count from {source}", "remove the field")
    if speculative.extra:
        yield Fault(f"{base}.extra", "prebuilt engines have template keys instead", f"use {BASE}.parameters")


def the_name_is_a_models(service: Service) -> Iterator[Fault]:
    name, form = service.spec.model.name, settings(service).repository
    if form == "llmapi" and name not in (None, MAIN):
        yield Fault("spec.model.name", f"Triton's LLM API model is always {MAIN}", "remove the field")
    elif name and not _MODEL_NAME.fullmatch(name):
        reason = "is a folder's name in Triton, and a part of its routes"
        yield Fault("spec.model.name", reason, "use letters, digits, dots, dashes and underscores")
    elif form == "templates" and service.served_name in {MAIN, *Repository(service).models} - {"ensemble"}:
        yield Fault("spec.model.name", f"{service.served_name} is a model already", "choose another")


def aliases_need_the_openai_front_end(service: Service) -> Iterator[Fault]:
    if service.spec.model.aliases and settings(service).frontend != "openai":
        reason = 'Triton\'s /v2 routes name the model in their path, and an alias replaces "model" in a body'
        yield Fault("spec.model.aliases", reason, f"remove it, or set {BASE}.frontend to openai")


def the_front_end_can_serve_it(service: Service) -> Iterator[Fault]:
    triton = settings(service)
    rows = [
        (
            f"{BASE}.frontend",
            launch.runs_the_llm_api(service),
            "cannot call the LLM API model, as trtllm can",
        ),
        (f"{BASE}.disaggregated", triton.disaggregated, "is one process, and both phases need MPI ranks"),
        (f"{BASE}.grpc", triton.grpc, "has one address for gRPC and for HTTP, which stays on loopback"),
    ]
    if triton.frontend == "openai":
        yield from refused("Triton's OpenAI front end", rows)


def grpc_needs_no_proxy(service: Service) -> Iterator[Fault]:
    if settings(service).grpc and service.spec.expose.api_key_secret:
        reason = "gRPC goes past the sidecar, so no API key would be asked for"
        yield Fault(f"{BASE}.grpc", reason, "remove it, or remove spec.expose.apiKeySecret")
    if settings(service).grpc and service.spec.decode.may_scale_to_zero:
        reason = "gRPC goes past the router, so no call would wake the service"
        yield Fault(f"{BASE}.grpc", reason, "remove it, or raise spec.decode.autoscale.min")


def args_suit_the_program(service: Service) -> Iterator[Fault]:
    openai = settings(service).frontend == "openai"
    for path, word in arg_entries(service):
        flag = FLAGS.name(word) or ""
        if word == ":":
            yield Fault(path, "mpirun would take it for the start of another program", "remove it")
        elif not HISTORY.knows(flag) or flag in FLAGS.owned:
            continue
        elif "_" in word.partition("=")[0]:
            yield Fault(path, "Triton's flags have no underscores", f"write {flag}")
        elif flag not in BOTH and (flag in FRONT_END_ONLY) != openai:
            runs = "the OpenAI front end" if openai else "tritonserver"
            yield Fault(path, f"{runs} has no flag {flag}", f"remove it, or change {BASE}.frontend")


RULES: Final[tuple[Rule, ...]] = (
    HISTORY.version_is_not_too_old,
    FLAGS.exist_in_the_version,
    args_suit_the_program,
    there_is_one_pool,
    the_ranks_have_the_gpus,
    option_rules.platform_faults,
    fields_suit_the_form,
    the_llm_api_can_run_it,
    prebuilt_engines_are_as_built,
    the_repository_has_the_speculative_method,
    speculation_suits_a_prebuilt_engine,
    the_name_is_a_models,
    aliases_need_the_openai_front_end,
    the_front_end_can_serve_it,
    grpc_needs_no_proxy,
    host.the_tier_fits,
)
