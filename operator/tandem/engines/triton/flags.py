"""The flags and variables of Triton and its OpenAI front end that are not the user's to set."""

from typing import Final

from tandem.engines.flags import ADDRESS, API_KEY, METRICS, PLAIN_HTTP, Flags
from tandem.engines.history import History

HISTORY: Final = History(title="Triton", package="tandem.engines.triton", replacements={})

_PORTS: Final = (
    *("--http-port", "--http-address", "--grpc-port", "--grpc-address", "--metrics-port"),
    *("--metrics-address", "--host", "--openai-port", "--kserve-http-port", "--kserve-grpc-port"),
)
# The front end embeds the server, and takes none of its other flags.
FRONT_END_ONLY: Final = frozenset(
    {"--backend", "--chat-template", "--default-max-tokens", "--lora-separator", "--tool-call-parser"}
    | {"--max-tool-call-parse-bytes", "--tritonserver-log-verbose-level", "--uvicorn-log-level"}
)
BOTH: Final = frozenset({"--http-max-input-size"})

FLAGS: Final = Flags(
    history=HISTORY,
    argparse=True,
    owned={
        **dict.fromkeys(_PORTS, ADDRESS),
        **dict.fromkeys(("--allow-http", "--enable-kserve-frontends"), PLAIN_HTTP),
        **dict.fromkeys(("--http-restricted-api", "--openai-restricted-api"), API_KEY),
        "--allow-metrics": METRICS,
        "--allow-grpc": "use spec.engine.triton.grpc",
        "--tokenizer": "use spec.engine.triton.tokenizer",
        "--model-repository": "use spec.model.uri and spec.engine.triton.repository",
        **dict.fromkeys(
            ("--model-control-mode", "--load-model"), "remove it: every replica loads the whole repository"
        ),
        **dict.fromkeys(
            ("--disable-auto-complete-config", "--strict-model-config"),
            "remove it: it follows from spec.engine.triton.repository",
        ),
    },
    owned_variables={
        "LLM_CONFIG_PATH": "use spec.engine.options",
        "TRTLLM_ORCHESTRATOR_SPAWN_PROCESSES": "use spec.engine.triton.disaggregated",
    },
    aliases={"--model-store": "--model-repository"},
)
