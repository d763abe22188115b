"""Rules for the flags in `args`."""

import dataclasses
from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault
from tandem.api.service import Service
from tandem.engines.flags import arg_entries
from tandem.engines.sglang.flags import FLAGS, HISTORY
from tandem.engines.sglang.launch import derived


def flags_exist(service: Service) -> Iterator[Fault]:
    """The parser keeps each removed flag in order to refuse it, so none passes for a longer one."""
    certain = HISTORY.covers(service.engine_version)
    for fault in FLAGS.exist_in_the_version(service):
        removed = certain and fault.fix in HISTORY.replacements.values()
        yield dataclasses.replace(fault, severity="error") if removed else fault


def flags_are_spelled_with_dashes(service: Service) -> Iterator[Fault]:
    for path, word in arg_entries(service):
        flag = word.partition("=")[0]
        if "_" in flag and HISTORY.knows(dashed := flag.replace("_", "-")):
            yield Fault(path, "SGLang's flags have no underscores", f"write {dashed}")


def args_leave_the_fields_in_effect(service: Service) -> Iterator[Fault]:
    """Some flags are free for what no field can say, such as another algorithm, until a field sets them."""
    for role in service.roles:
        words = FLAGS.with_users((), service, role)
        for flag, value in derived(service, role).items():
            if value is not None and flag not in FLAGS.owned and FLAGS.value(words, flag) is not None:
                reason = f"{flag} would override the {value} that follows from a field"
                yield Fault(FLAGS.path(service, role, flag), reason, "keep one of them")


RULES: Final = (flags_exist, flags_are_spelled_with_dashes, args_leave_the_fields_in_effect)
