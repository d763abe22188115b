"""The resource's `spec`.

A default is part of the contract: revision hashes leave out default values, so none may ever change.
"""

from collections.abc import Iterator
from typing import Annotated, Final, Literal, cast, get_args

from pydantic import ConfigDict, Field

from tandem.api.base import (
    Count,
    DataKey,
    Duration,
    HttpUrl,
    Model,
    ObjectName,
    Opaque,
    Positive,
    PositiveOrAuto,
    Quantity,
    Word,
    cel,
)
from tandem.api.core import EnvFrom, EnvVar, Reference, Resources
from tandem.api.gateway import Gateway
from tandem.api.rollout import ONE_SOURCE_OF_REPLICAS, Autoscale, Budget, Rollout, Targets
from tandem.api.sources import Uri
from tandem.api.tenancy import Tenant, Tracing
from tandem.api.topology import (
    Events,
    LabelValue,
    Offload,
    Parallelism,
    Rdma,
    ResourceName,
    Scheduling,
    Volume,
)
from tandem.api.triton import Triton
from tandem.state import PoolSettings, Settings
from tandem.units import duration, quantity, seconds

# Text that follows a flag on a command line, and so must not look like one.
Value = Annotated[str, Field(max_length=1024, pattern=r"^[^-\x00-\x1f][^\x00-\x1f]*$")]
Vendor = Literal["nvidia", "amd", "intel", "ascend", "none"]
EngineType = Literal["vllm", "sglang", "trtllm", "triton", "llamacpp"]
Policy = Literal["prefix", "leastLoad"]
Task = Literal["generate", "embed", "score", "classify", "transcribe"]

# What routers and sidecars do with no settings file is also the default here.
_DEFAULTS: Final = Settings()


class TokenSecret(Model):
    name: ObjectName
    """A Secret in the service's namespace."""
    key: DataKey = "HF_TOKEN"
    """The key that holds the token."""


class Adapter(Model):
    name: Value
    """What clients send as "model" to use it."""
    uri: Uri
    """Where it is, written as model.uri."""


class ModelSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=cel(
            "self.uri.startsWith('hf://') || !has(self.revision)",
            "only an hf:// model has revisions; remove the field",
            ".revision",
        )
    )

    uri: Uri
    """hf://org/name, pvc://claim/path, s3://bucket/path (also gs:// and az://), oci://registry/image:tag, or
    file:///path (in the image, or mounted by podTemplate)."""
    revision: Value | None = None
    """A commit, tag or branch of an hf:// model. Pin it, so that all pods load the same weights."""
    file: Value | None = None
    """The GGUF file within the repository or folder (llama.cpp)."""
    name: Value | None = None
    """What clients send as "model". Default: org/name for hf://, else the resource's name."""
    aliases: Annotated[list[Value], Field(max_length=64)] = Field(default_factory=list)
    """More names that clients may send as "model". Routers translate them, so an edit restarts nothing."""
    task: Task = "generate"
    """What the model does. score is also for rerankers, and transcribe for speech to text."""
    mirror: HttpUrl | None = None
    """A server to download hf:// models from, in place of huggingface.co."""
    cache: Volume | None = None
    """Where downloads are kept, and compiled code unless pods share the claim. Default: an emptyDir."""
    token_secret: TokenSecret | None = None
    """The Hugging Face token for a gated or private model."""
    max_length: PositiveOrAuto | None = None
    """Tokens per request, prompt and answer together. auto is the longest that fits (vLLM). Default: the
    model's; 4096 for llama.cpp."""
    dtype: Word | None = None
    """The type of weights and activations, such as bfloat16 (vLLM, SGLang)."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    quantization: Word | None = None
    """The method, such as fp8 or awq (vLLM, SGLang). Default: what the checkpoint says."""
    adapters: list[Adapter] = Field(default_factory=list)
    """LoRA adapters that are served beside the model."""
    adapter_loading: Literal["start", "live"] = "start"
    """With live, running engines load and unload adapters, so an edit of them restarts nothing (vLLM)."""

    @property
    def length(self) -> int | None:
        """`max_length`, where it is known before the engine starts."""
        return None if self.max_length == "auto" else self.max_length

    @property
    def is_pooling(self) -> bool:
        """Whether it answers from one pass over its input, and generates no tokens."""
        return self.task in ("embed", "score", "classify")


class Speculative(Model):
    method: Word
    """What proposes tokens: ngram, draft, eagle, eagle3, mtp, or any other method that this version of the
    engine has, such as dflash."""
    model: Uri | None = None
    """The draft model or head, written as model.uri. ngram, mtp and lookahead need none, nor does an
    engine that was built with its heads."""
    tokens: Annotated[int, Field(ge=1, le=256)] = 3
    """Tokens proposed in one step."""
    extra: Opaque = Field(default_factory=dict)
    """Merged into the engine's own settings (--speculative-config in vLLM)."""


class EngineSpec(Model):
    type: EngineType = "vllm"
    """The inference server. Each refuses the fields that it cannot honour."""
    version: Word | None = None
    """Chooses flags and the default image: "0.33.0" for vLLM, "b9246" for llama.cpp, "26.07" for Triton.
    Default: the image's tag; with no image, this release's default, which the service then keeps."""
    image: Annotated[str, Field(max_length=512, pattern=r"^[^\s]+$")] | None = None
    """Default: the official image for type, version and gpu.vendor."""
    command: list[str] = Field(default_factory=list)
    """Replaces the program (`vllm serve`, or the image's entrypoint), not the rendered arguments."""
    args: list[str] = Field(default_factory=list)
    """More flags, passed on as they are. A flag that a field or Tandem owns is refused."""
    env: list[EnvVar] = Field(default_factory=list)
    """Variables of the engine. They win over derived ones."""
    env_from: list[EnvFrom] = Field(default_factory=list)
    """ConfigMaps and Secrets whose keys become variables of the engine."""
    speculative: Speculative | None = None
    """Speculative decoding."""
    structured_output: Word | None = None
    """What enforces JSON schemas and grammars, such as xgrammar. Default: the engine's choice."""
    options: Opaque = Field(default_factory=dict)
    """More keys for TensorRT-LLM's options file, or for the model.yaml of Triton's LLM API model."""
    triton: Triton | None = None
    """Triton's model repository and front ends."""

    def uris(self) -> Iterator[tuple[str, str]]:
        """What the engine loads beside the model and its adapters, each with its path from here."""
        if self.speculative and self.speculative.model:
            yield "speculative.model", self.speculative.model
        if self.triton and self.triton.tokenizer:
            yield "triton.tokenizer", self.triton.tokenizer

    def sections(self) -> list[str]:
        """The engine types that have a section of their own name here."""
        return [name for name in get_args(EngineType) if getattr(self, name, None) is not None]


class Transfer(Model):
    connector: Literal["nixl", "mooncake", "slots"] | None = None
    """What moves the KV blocks. Default: nixl; mooncake on Ascend; slots, its only one, for llama.cpp."""
    min_prompt_tokens: Count = _DEFAULTS.min_prompt_tokens
    """A prompt with fewer uncached tokens than this is computed on decode, and any other on prefill. If it
    is not stated, routers take whichever is sooner."""
    lease: Duration = "30s"
    """How long prefill holds a prompt's blocks for decode to fetch, in whole seconds.

    TensorRT-LLM cannot renew a lease, so there the default of 30s gives 3m.
    """
    extra: Opaque = Field(default_factory=dict)
    """Merged into the connector's own settings. In vLLM that is kv_connector_extra_config, except for keys
    of the object around it, such as kv_buffer_device."""

    @property
    def has_default_lease(self) -> bool:
        return seconds(self.lease) == seconds(Transfer().lease)


class Kv(Model):
    dtype: Word | None = None
    """The cache's type, such as fp8 (vLLM) or q8_0 (llama.cpp)."""
    block_size: Positive | None = None
    """Tokens per block."""
    prefix_caching: bool | None = None
    """Reuse the cache of earlier prompts that begin alike. Default: the engine's."""
    transfer: Transfer | None = None
    """How the cache moves from prefill to decode. Needs prefill, which works without it."""
    offload: Offload = Field(default_factory=Offload)
    """Keeps blocks that leave the device in host memory, and on disk."""
    connectors: Annotated[list[Opaque], Field(max_length=8)] = Field(default_factory=list)
    """More of vLLM's KV connectors, such as {kv_connector: LMCacheConnectorV1}. Each is an object of
    --kv-transfer-config, and is chained after the transfer and the offload."""
    events: Events = Field(default_factory=Events)
    """ZMQ messages that tell which blocks each engine holds (vLLM, SGLang)."""


class Gpu(Model):
    vendor: Vendor | None = None
    """Chooses the default image and resource; none runs on the CPU. Default: nvidia."""
    resource: ResourceName | None = None
    """The resource to ask for, whose taint is tolerated. Default: nvidia.com/gpu, amd.com/gpu,
    gpu.intel.com/i915 or huawei.com/Ascend910."""
    claim_template: ObjectName | None = None
    """A ResourceClaimTemplate that gives each pod its GPUs, in place of the resource."""
    count: Positive | None = None
    """GPUs per pod. Default: what parallelism needs."""
    product: LabelValue | None = None
    """Only nodes whose vendor's product label has this value, such as NVIDIA-H100-80GB-HBM3."""
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of a GPU's memory that the engine takes. In TensorRT-LLM, of what the weights leave."""


class Batching(Model):
    max_sequences: Positive | None = None
    """Requests that one replica runs at once. Default: the engine's own; 4 for llama.cpp."""
    max_tokens: Positive | None = None
    """Tokens per step. Default: the engine's; 128 for llama.cpp on a CPU."""
    chunked_prefill: bool | None = None
    """Split a long prompt over several steps. Default: the engine's. llama.cpp always does."""
    max_queue: Count = PoolSettings().max_queue
    """Waiting requests per replica, beyond which the answer is 429."""


class Pool(Model):
    model_config = ConfigDict(json_schema_extra=ONE_SOURCE_OF_REPLICAS)

    replicas: Count = 1
    """Engines in the pool."""
    autoscale: Autoscale | None = None
    """Sizes the pool by its load, instead of replicas."""
    rollout: Budget = Field(default_factory=Budget)
    """Wins over spec.rollout, key by key."""
    parallelism: Parallelism = Field(default_factory=Parallelism)
    """How one replica spreads over GPUs and nodes."""
    resources: Resources = Field(default_factory=Resources)
    """Requests and limits of the engine container. GPUs come from gpu. With no memory stated, the request
    covers offload and shared memory."""
    shared_memory: Quantity | None = None
    """The size of /dev/shm, which counts against the memory limit as it fills. Default for vLLM: 1Gi per
    GPU, and the CPU tier."""
    batching: Batching = Field(default_factory=Batching)
    """How much work one replica takes."""
    gpu: Gpu = Field(default_factory=Gpu)
    """Wins over spec.gpu, key by key."""
    offload: Offload = Field(default_factory=Offload)
    """Wins over kv.offload, key by key."""
    args: list[str] = Field(default_factory=list)
    """Wins over engine.args, flag by flag. One that changes the KV layout must be the same in all pools."""
    env: list[EnvVar] = Field(default_factory=list)
    """Wins over engine.env, name by name."""
    options: Opaque = Field(default_factory=dict)
    """Wins over engine.options, key by key."""
    pod_template: Opaque = Field(default_factory=dict)
    """Merged after spec.podTemplate."""

    @property
    def may_scale_to_zero(self) -> bool:
        return self.autoscale is not None and not self.autoscale.min

    def desired_replicas(self, autoscaled: int | None = None) -> int:
        """`autoscaled` is the autoscaler's choice. Before its first, one replica runs even with a min of 0,
        so that a bad spec shows at once."""
        if self.autoscale is None:
            return self.replicas
        return min(max(1 if autoscaled is None else autoscaled, self.autoscale.min), self.autoscale.max)


class Router(Model):
    replicas: Count = 2
    """Router pods."""
    policy: Policy = cast(Policy, _DEFAULTS.policy)
    """prefix weighs what each replica has cached against its queue; leastLoad takes the least busy."""
    request_timeout: Duration = duration(_DEFAULTS.request_timeout)
    """The longest that one request may take. A stopping router waits that long for its requests."""
    max_request_size: Quantity = quantity(_DEFAULTS.max_request_size)
    """The largest request body."""
    wake_timeout: Duration = "10m"
    """How long a request is held while a pool wakes from autoscale.min 0."""
    max_held: Positive = _DEFAULTS.max_held
    """Requests that each router holds while no engine is available, beyond which the answer is 503."""
    resume: bool = _DEFAULTS.resume
    """A stream whose engine fails or must stop goes on from another pod. With false it ends with an error."""
    pod_template: Opaque = Field(default_factory=dict)
    """A PodTemplateSpec, merged as `kubectl patch` would. The container is `router`."""


class ApiKeySecret(Model):
    name: ObjectName
    """A Secret in the service's namespace."""
    key: DataKey = "api-keys"
    """The key that holds the API keys: on each line a key, or a tenant's name, a colon, a space and a key."""


class Cors(Model):
    origins: Annotated[list[Annotated[str, Field(max_length=320)]], Field(max_length=64)]
    """Sites whose pages may call the service, such as https://chat.example.com. "*" is any."""


class Expose(Model):
    service_type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The type of the Service that clients use."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    """That Service's port."""
    labels: dict[str, str] = Field(default_factory=dict)
    """That Service's labels, beside Tandem's own."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """That Service's annotations."""
    api_key_secret: ApiKeySecret | None = None
    """Bearer keys that router and sidecars require. Edits to the Secret apply without a restart."""
    network_policy: bool = True
    """Close all ports of engine pods but 8000 and 8001 to pods outside this service."""
    gateway: Gateway | None = None
    """Makes an HTTPRoute to the service. Needs Gateway API."""
    cors: Cors | None = None
    """Lets browsers call the service from other sites."""
    extra_routes: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=64)] = Field(
        default_factory=list
    )
    """More of the engine's routes to relay, such as "POST /infill". Its admin routes are refused."""


class Health(Model):
    startup_timeout: Duration = duration(_DEFAULTS.startup_timeout)
    """An engine that has produced no token this long after its start is restarted."""
    stall_timeout: Duration = duration(_DEFAULTS.stall_timeout)
    """An engine with no progress for this long leaves rotation."""
    restart_after: Duration = duration(_DEFAULTS.restart_after)
    """An engine with no progress for this long is restarted. 0: never."""
    drain_timeout: Duration = duration(_DEFAULTS.drain_timeout)
    """How long a stopping engine pod may take to finish its requests."""


class Spec(Model):
    model_config = ConfigDict(
        json_schema_extra=cel(
            "has(self.prefill) || !has(self.kv) || !has(self.kv.transfer)",
            "there is no prefill pool to transfer from; add spec.prefill, or remove the field",
            ".kv.transfer",
        )
    )

    model: ModelSpec
    """The model to serve."""
    engine: EngineSpec = Field(default_factory=EngineSpec)
    """The inference server that runs it."""
    kv: Kv = Field(default_factory=Kv)
    """The KV cache."""
    gpu: Gpu = Field(default_factory=Gpu)
    """The accelerator of each engine pod."""
    rdma: Rdma | None = None
    """Gives engine pods an RDMA device, for KV transfer and between nodes."""
    scheduling: Scheduling = Field(default_factory=Scheduling)
    """Gang scheduling."""
    image_pull_secrets: list[Reference] = Field(default_factory=list)
    """For every pod of the service."""
    pod_template: Opaque = Field(default_factory=dict)
    """A PodTemplateSpec for engine pods, merged as `kubectl patch` would. The containers are `engine` and
    `sidecar`."""
    prefill: Pool | None = None
    """The pool that computes prompts. Without it, decode does both phases."""
    decode: Pool = Field(default_factory=Pool)
    """The pool that generates tokens. `kubectl scale` sets its replicas."""
    router: Router = Field(default_factory=Router)
    """The pods that spread requests over the engines."""
    expose: Expose = Field(default_factory=Expose)
    """How clients reach the service."""
    tenants: Annotated[list[Tenant], Field(max_length=2000)] = Field(default_factory=list)
    """Priorities, weights and limits, by the names in the key file. Other names have the defaults."""
    tracing: Tracing | None = None
    """Has the routers send OpenTelemetry spans."""
    health: Health = Field(default_factory=Health)
    """Time-outs that sidecars enforce."""
    targets: Targets = Field(default_factory=Targets)
    """What nine streamed requests in ten should meet. `tandem status` says how many do, and autoscaled pools
    are sized for them."""
    rollout: Rollout = Field(default_factory=Rollout)
    """How an edit replaces running engines."""
    paused: bool = False
    """The operator changes nothing but status."""
