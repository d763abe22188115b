"""Rules for the flags in `args`."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault, warning
from tandem.api.service import Service
from tandem.engines.flags import arg_entries
from tandem.engines.llamacpp import extras
from tandem.engines.llamacpp.flags import FLAGS
from tandem.engines.llamacpp.history import HISTORY

_ADAPTER_FLAGS: Final = ("--lora", "--lora-scaled", "--lora-init-without-apply")


def values_are_items_of_their_own(service: Service) -> Iterator[Fault]:
    for path, word in arg_entries(service):
        flag, equals, _ = word.partition("=")
        if equals and FLAGS.history.knows(FLAGS.name(flag) or "") and not FLAGS.among(word, FLAGS.owned):
            reason, fix = f"llama.cpp does not take {flag}=VALUE", "write flag and value as two items"
            yield Fault(path, reason, fix, HISTORY.severity(service.engine_version))


def a_tensor_split_has_flash_attention(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        words = FLAGS.with_users((), service, role)
        if FLAGS.value(words, "--flash-attn") == "off" and FLAGS.value(words, "--split-mode") == "tensor":
            yield Fault(
                FLAGS.path(service, role, "--flash-attn"),
                "--split-mode tensor needs flash attention",
                "remove it, which gives auto",
                HISTORY.severity(service.engine_version),
            )


def extras_are_stated_once(service: Service) -> Iterator[Fault]:
    derived = dict.fromkeys(_ADAPTER_FLAGS if service.spec.model.adapters else (), "spec.model.adapters")
    derived |= dict.fromkeys(extras.speculation(service), "spec.engine.speculative")
    for path, word in arg_entries(service):
        if flag := FLAGS.among(word, derived):
            yield Fault(path, f"{flag} is derived from {derived[flag]}", "keep one of them")


def the_task_decides_on_ranking(service: Service) -> Iterator[Fault]:
    for role in service.roles:
        if service.spec.model.task == "score":
            if FLAGS.in_args(service, role, "--pooling") not in (None, "rank"):
                path = FLAGS.path(service, role, "--pooling")
                yield Fault(path, "--pooling would turn off the ranking that task score needs", "remove it")
        elif FLAGS.in_args(service, role, "--reranking") is not None:
            reason = "--reranking changes how the sidecar must probe the engine"
            yield warning(FLAGS.path(service, role, "--reranking"), reason, "set spec.model.task to score")


RULES: Final = (
    FLAGS.exist_in_the_version,
    values_are_items_of_their_own,
    a_tensor_split_has_flash_attention,
    extras_are_stated_once,
    the_task_decides_on_ranking,
)
