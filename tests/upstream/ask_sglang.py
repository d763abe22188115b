"""Run by SGLang's Python: reads command lines as JSON, and writes what SGLang makes of each to a file."""

import argparse
import contextlib
import io
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import transformers.utils

# SGLang imports torchvision, which has no build for this PyTorch. transformers must first see it absent.
transformers.utils.is_torchvision_available()
for module in ("", ".transforms", ".transforms.functional", ".transforms.v2", ".io"):
    sys.modules[f"torchvision{module}"] = MagicMock()

from sglang.srt.arg_groups.model_override_base import resolved_view  # noqa: E402
from sglang.srt.server_args import ServerArgs, prepare_server_args  # noqa: E402

SHOWN = ("speculative_num_steps", "speculative_num_draft_tokens", "speculative_eagle_topk", "hicache_size")


def verdict(words):
    """All that the server does with its arguments before it touches a GPU."""
    with contextlib.redirect_stderr(io.StringIO()) as usage:
        try:
            args = prepare_server_args(words)
            args.resolve_once()
            args.check_server_args()
        except SystemExit:
            return {"refused": usage.getvalue().splitlines()[-1]}
        except Exception as error:
            return {"refused": repr(error)}
    return {name: getattr(resolved_view(args), name) for name in SHOWN}


parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
living = [action for action in parser._actions if not getattr(action, "error_message", None)]
answer = {
    "flags": [{"names": action.option_strings, "choices": list(action.choices or ())} for action in living],
    "verdicts": {name: verdict(words) for name, words in json.load(sys.stdin).items()},
}
Path(sys.argv[1]).write_text(json.dumps(answer, default=str))
