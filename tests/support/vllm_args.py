"""Arguments of `vllm serve` that both Tandem's rules and vLLM's own parser are asked about."""

ACCEPTED = [
    ["--seed", "-1", "--enforce-eager"],
    ["--seed=1_000", "--no-enforce-eager"],
    ["--disable-log-requests"],
    ["--max-lora-rank", "064"],
    ["--cudagraph-capture-sizes", "1", "2"],
    ["--chat-template", "-x y"],
    ["-cc.mode", "3", "-O3"],
    ["-cc", '{"max_cudagraph_capture_size": 1k}'],
    ["--api-server-count", "1"],
    ["--safetensors-load-strategy", "None"],
    ["--kv-cache-memory-bytes", "4G"],
]
# With a part of what Tandem says.
REFUSED = [
    (["--enforce-eager", "true"], "takes no value"),
    (["--enforce_eager=false"], "takes no value"),
    (["--seed"], "needs a value"),
    (["--seed", "--enforce-eager"], "needs a value"),
    (["--cudagraph-capture-sizes"], "needs a value"),
    (["--seed", "1", "2"], "takes one value"),
    (["--seed=1", "\u2013enforce-eager"], "plain hyphens"),
    (["--seed", "1.5"], "a whole number"),
    (["--cpu-offload-gb", "4Gi"], "a number"),
    (["--no-seed"], "no switch"),
    (["-cc", "{mode: 3}"], "JSON"),
    (["--compilation-config", "'{\"mode\": 3}'"], "JSON"),
    (["--scheduling-policy=prority"], "did you mean priority?"),
    (["--max-lora-rank", "48"], "1, 8, 16, 32, 64"),
]
