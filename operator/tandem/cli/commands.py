"""Each command's summary, then its examples. Its module has `configure(parser)` and `run(args) -> int`."""

from typing import Final

OVERVIEW: Final = (
    "tandem validate -f qwen.yaml",
    "tandem status qwen -n llm",
    "tandem status --help",
)

FOR_USERS: Final[dict[str, tuple[str, ...]]] = {
    "validate": (
        "check InferenceService and InferenceEndpoint files, offline",
        "tandem validate -f qwen.yaml",
        "tandem validate -f qwen.yaml --gpu-memory 80Gi  # and that the model fits",
        "kubectl kustomize production | tandem validate -f -",
    ),
    "render": (
        "print the objects that a service or an endpoint becomes, offline",
        "tandem render -f qwen.yaml",
        "tandem render -f qwen.yaml -n llm -o json",
    ),
    "diff": (
        "say which pools an edit restarts, why, and on how many GPUs",
        "tandem diff qwen.yaml  # against the cluster",
        "git show main:qwen.yaml | tandem diff - qwen.yaml --exit-code",
    ),
    "import": (
        "turn a KServe resource, a Deployment or an engine's command line into an InferenceService",
        "tandem import -f kserve.yaml > qwen.yaml",
        "kubectl get deployment vllm -o yaml | tandem import -f -",
        "echo vllm serve Qwen/Qwen3-32B -tp 2 | tandem import -f -",
    ),
    "schema": (
        "print the resource's JSON Schema, for editors",
        "tandem schema > schema.json",
        "# Then begin a manifest with: # yaml-language-server: $schema=schema.json",
    ),
    "status": (
        "show a service's pools, pods, KV pairs and problems, or an endpoint's models",
        "tandem status -A  # a line for each",
        "tandem status qwen -n llm",
        "tandem status qwen --context production --watch",
    ),
    "verify": (
        "run a KV hand-off now and print what moved",
        "tandem verify qwen -n llm",
        "tandem verify qwen --offload",
    ),
    "restart": (
        "roll a service's engines, or retry a failed rollout",
        "tandem restart qwen -n llm",
        "tandem restart qwen --pool prefill",
    ),
    "promote": ("let a canary go on to all replicas", "tandem promote qwen -n llm"),
    "history": (
        "list a service's past rollouts: when, what changed, and how each ended",
        "tandem history qwen",
    ),
    "rollback": (
        "put an earlier spec back",
        "tandem rollback qwen -n llm",
        "tandem rollback qwen --to 3",
    ),
    "report": (
        "write an archive for a bug report, with no Secret, key or prompt in it",
        "tandem report qwen -n llm",
    ),
    "completion": (
        "print the script that makes a shell complete commands, flags and names",
        "source <(tandem completion bash)",
        "source <(tandem completion zsh)",
        "tandem completion fish | source",
    ),
}

FOR_PODS: Final[dict[str, tuple[str, ...]]] = {
    "operator": ("run the controller", "tandem operator --image registry.example.com/tandem:0.1.0 -n llm"),
    "router": ("run a router", "tandem router --listen :8000 --members 10.0.0.1:8000,10.0.0.2:8000"),
    "sidecar": (
        "run an engine's sidecar",
        "tandem sidecar --engine vllm --listen :8000 --upstream 127.0.0.1:8200",
    ),
    "download": ("copy a model from a bucket at the start of its pod",),
    "prepare": ("make an engine's files at the start of its pod",),
    "wait": ("wait until the sidecar of this pod answers",),
    "drain": ("tell the sidecar of this pod to start draining",),
}

COMMANDS: Final = FOR_USERS | FOR_PODS
