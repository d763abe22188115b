"""Scheduler settings that are valid one by one, but together stop vLLM at start or under load."""

import re
from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, Severity, warning
from tandem.api.names import Role
from tandem.api.service import Service
from tandem.engines.flags import stated
from tandem.engines.vllm import extras
from tandem.engines.vllm.flags import FLAGS, prefix_caching
from tandem.engines.vllm.history import HISTORY
from tandem.engines.vllm.release import release

_STEPS: Final = "--num-scheduler-steps"
_CHUNKED_STEPS: Final = (0, 6, 3)
_LONG_CONTEXT: Final = 32768  # above it, the old engine turns chunked prefill on by itself


def unchunked_prompts_fit_a_step(service: Service) -> Iterator[Fault]:
    length = service.spec.model.length
    for role in service.roles:
        batching = service.pool(role).batching
        # Before 0.8 it is off unless the context is long, or a variable chooses the V1 engine.
        usually_off = release(service) < (0, 8) and (length or 0) <= _LONG_CONTEXT
        chosen = any(entry.name == "VLLM_USE_V1" for entry in service.env(role))
        off = usually_off and not chosen if batching.chunked_prefill is None else not batching.chunked_prefill
        if off and batching.max_tokens and batching.max_tokens < (length or 0):
            reason = f"{batching.max_tokens} is below model.maxLength, and chunkedPrefill is off"
            fix = f"raise it to {length}, or set chunkedPrefill to true"
            yield Fault(f"spec.{role}.batching.maxTokens", reason, fix)


def multi_step_does_not_speculate(service: Service) -> Iterator[Fault]:
    for role in _multi_step_roles(service):
        if service.spec.engine.speculative or FLAGS.in_args(service, role, "--speculative-model"):
            reason = f"vLLM refuses multi-step scheduling ({_STEPS}) with speculative decoding"
            yield Fault(FLAGS.path(service, role, _STEPS), reason, "remove one of the two")


def early_multi_step_is_not_chunked(service: Service) -> Iterator[Fault]:
    for role in _multi_step_roles(service) if release(service) < _CHUNKED_STEPS else ():
        chunked, path = service.pool(role).batching.chunked_prefill, f"spec.{role}.batching.chunkedPrefill"
        reason = (
            f"vLLM {service.engine_version} refuses multi-step scheduling ({_STEPS}) with chunked prefill"
        )
        fix = "set it to false, or use 0.6.3 or later"
        if chunked:
            yield Fault(path, reason, fix)
        elif chunked is None and (service.spec.model.length or 0) > _LONG_CONTEXT:
            yield warning(
                path, f"{reason}, which it turns on for most models above {_LONG_CONTEXT} tokens", fix
            )


def chunked_multi_step_has_no_pipeline(service: Service) -> Iterator[Fault]:
    for role in _chunked_multi_step_roles(service):
        if service.pool(role).parallelism.pipeline > 1:
            reason = f"vLLM refuses a pipeline with both multi-step scheduling ({_STEPS}) and chunked prefill"
            yield Fault(f"spec.{role}.parallelism.pipeline", reason, "remove one of the three")


def chunked_multi_step_holds_whole_prompts(service: Service) -> Iterator[Fault]:
    length = service.spec.model.length
    for role in _chunked_multi_step_roles(service):
        budget, path = service.pool(role).batching.max_tokens, f"spec.{role}.batching.maxTokens"
        reason = (
            f"multi-step scheduling ({_STEPS}) splits no prompt, so vLLM drops each one above {budget} tokens"
        )
        if budget and not length:
            yield warning(path, reason, f"set model.maxLength to {budget}, or remove the field")
        elif budget and length and budget < length:
            # On a CPU, later releases turn multi-step scheduling off.
            severity: Severity = "warning" if service.vendor(role) == "none" else "error"
            yield Fault(path, reason, f"raise it to model.maxLength ({length}), or remove it", severity)


def chunked_multi_step_caches_no_prefix(service: Service) -> Iterator[Fault]:
    if any(prefix_caching(service, role) for role in _chunked_multi_step_roles(service)):
        reason = (
            f"prefix caching with multi-step scheduling ({_STEPS}) and chunked prefill crashed a "
            "pre-release of vLLM 0.6.3 under load"
        )
        yield warning("spec.kv.prefixCaching", reason, "test it at full load, or turn one of the three off")


def speculation_with_adapters_fits_a_step(service: Service) -> Iterator[Fault]:
    speculative = service.spec.engine.speculative
    if not (speculative and speculative.tokens and release(service) >= (0, 11, 1)):
        return
    for role in service.roles:
        batching = service.pool(role).batching
        needed = (batching.max_sequences or 0) * (speculative.tokens + 1)
        if _has_lora(service, role) and batching.max_tokens and batching.max_tokens < needed:
            reason = "with adapters and speculation, a step must hold maxSequences x (speculative.tokens + 1)"
            yield Fault(
                f"spec.{role}.batching.maxTokens",
                reason,
                f"raise it to {needed}",
                HISTORY.severity(service.engine_version),
            )


def the_host_holds_every_loaded_adapter(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        on_host = _number(service, role, "--max-cpu-loras")
        words = FLAGS.with_users(stated(extras.defaults(service)), service, role)
        loaded = FLAGS.value(words, "--max-loras") or ""
        if _has_lora(service, role) and re.fullmatch("[0-9]{1,18}", loaded) and 0 < on_host < int(loaded):
            path, reason = FLAGS.path(service, role, "--max-cpu-loras"), f"is below --max-loras ({loaded})"
            yield Fault(
                path,
                f"--max-cpu-loras {reason}",
                f"raise it to {loaded}",
                HISTORY.severity(service.engine_version),
            )


def long_prompts_can_occur(service: Service) -> Iterator[Fault]:
    flag, length = "--long-prefill-token-threshold", service.spec.model.length
    for role in service.roles:
        if length and _number(service, role, flag) > length:
            # Older releases check it only together with --max-num-partial-prefills.
            severity = HISTORY.severity(service.engine_version) if release(service) >= (0, 27) else "warning"
            reason = f"{flag} is above model.maxLength ({length})"
            yield Fault(FLAGS.path(service, role, flag), reason, "lower it", severity)


def _number(service: Service, role: Role, flag: str) -> int:
    text = FLAGS.in_args(service, role, flag) or ""
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else 0


def _multi_step_roles(service: Service) -> list[Role]:
    exists = FLAGS.history.has(_STEPS, service.engine_version)
    return [role for role in service.roles if exists and _number(service, role, _STEPS) > 1]


def _has_lora(service: Service, role: Role) -> bool:
    is_stated = service.loads_adapters_live or service.spec.model.adapters
    return bool(is_stated) or FLAGS.in_args(service, role, "--enable-lora") is not None


def _chunked_multi_step_roles(service: Service) -> list[Role]:
    roles = _multi_step_roles(service) if release(service) >= _CHUNKED_STEPS else []
    return [role for role in roles if service.pool(role).batching.chunked_prefill]


RULES: Final = (
    unchunked_prompts_fit_a_step,
    multi_step_does_not_speculate,
    early_multi_step_is_not_chunked,
    chunked_multi_step_has_no_pipeline,
    chunked_multi_step_holds_whole_prompts,
    chunked_multi_step_caches_no_prefix,
    speculation_with_adapters_fits_a_step,
    the_host_holds_every_loaded_adapter,
    long_prompts_can_occur,
)
