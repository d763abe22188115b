"""The fields that llama-server's flags become."""

from collections.abc import Mapping
from typing import Final

from tandem.importing import values
from tandem.importing.draft import Draft
from tandem.importing.engines.reader import Reader
from tandem.importing.values import Flag, Rule, count, switch, text, to


def _repository(draft: Draft, _: str, flag: Flag) -> None:
    repository, _, quantization = text(flag).partition(":")
    draft.put("model.uri", f"hf://{repository}")
    if quantization:
        draft.drop(f":{quantization} of {flag.name}", "name that GGUF file in spec.model.file")


def _context(draft: Draft, role: str, flag: Flag) -> None:
    """Stated slots divide it among them, and maxLength is for one request."""
    if not count(flag):
        draft.drop(f"{flag.name} 0", "state the model's length in spec.model.maxLength")
    draft.put("model.maxLength", count(flag) // (draft.get(f"{role}.batching.maxSequences") or 1) or None)


_RULES: Final[Mapping[str, Rule]] = {
    "--model": to("model.uri", lambda flag: f"file:///{text(flag).lstrip('.~/')}"),
    "--hf-repo": _repository,
    "--hf-file": to("model.file", text),
    "--alias": values.served_names,
    "--embedding": to("model.task", lambda _: "embed"),
    "--embeddings": to("model.task", lambda _: "embed"),
    "--reranking": to("model.task", lambda _: "score"),
    "--parallel": to("POOL.batching.maxSequences", count),
    "--ctx-size": _context,
    "--batch-size": to("POOL.batching.maxTokens", count),
    "--cache-prompt": to("kv.prefixCaching", switch),
    "--cache-ram": to("POOL.offload.cpu", lambda flag: f"{count(flag)}Mi"),
}

READER: Final = Reader(
    "llamacpp",
    programs=(("", "llama-server"),),
    image="llama.cpp",
    has_entrypoint=True,
    rules=_RULES,
    gpu_flag="--n-gpu-layers",
)
