"""Flags for what goes with the model: adapters and speculation."""

from typing import Final

from tandem.api.service import Service

METHODS: Final = {"ngram": "ngram-simple", "draft": "draft-simple", "mtp": "draft-mtp"}
_LOOKUP: Final = 12  # tokens; the server's default


def adapters(service: Service) -> dict[str, object]:
    """Each is loaded switched off, and the sidecar switches on the one that a request names."""
    paths = [service.locate(adapter.uri).location for adapter in service.spec.model.adapters]
    return {"--lora-scaled": ",".join(f"{path}:0" for path in paths) or None}


def speculation(service: Service) -> dict[str, object]:
    speculative = service.spec.engine.speculative
    if speculative is None:
        return {}
    tokens = speculative.tokens
    flags: dict[str, object] = {"--spec-type": METHODS.get(speculative.method), "--spec-draft-n-max": tokens}
    if speculative.method == "ngram":  # it proposes nothing that is shorter than what it looks up
        flags |= {"--spec-ngram-simple-size-m": tokens, "--spec-ngram-simple-size-n": min(tokens, _LOOKUP)}
    if speculative.model:
        source = service.locate(speculative.model)
        flags["--hf-repo-draft" if source.hub else "--model-draft"] = source.location
    return flags
