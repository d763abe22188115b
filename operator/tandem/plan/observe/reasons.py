"""The reasons of conditions and Events. They are public: alerts and scripts match on them."""

from typing import Final

# The spec cannot be applied.
INVALID_SPEC: Final = "InvalidSpec"
UNKNOWN_REVISION: Final = "UnknownRevision"
MISSING_INTEGRATION: Final = "MissingIntegration"
NAME_CONFLICT: Final = "NameConflict"
AWAITING_DELETION: Final = "AwaitingDeletion"
FORBIDDEN: Final = "Forbidden"
PAUSED: Final = "Paused"

# A pod is not created, scheduled or started.
QUOTA_EXCEEDED: Final = "QuotaExceeded"
POD_SECURITY: Final = "PodSecurity"
PODS_REFUSED: Final = "PodsRefused"
SCHEDULING: Final = "Scheduling"
UNSCHEDULABLE: Final = "Unschedulable"
WAITING_FOR_CAPACITY: Final = "WaitingForCapacity"
VOLUME_IN_USE: Final = "VolumeInUse"
UNBOUND_CLAIM: Final = "UnboundClaim"
SETUP_FAILED: Final = "SetupFailed"
IMAGE_PULL: Final = "ImagePull"
CANNOT_START: Final = "CannotStart"
MISSING_SECRET: Final = "MissingSecret"
MISSING_CONFIG_MAP: Final = "MissingConfigMap"
MISSING_CLAIM: Final = "MissingClaim"
STARTING: Final = "Starting"

# A model cannot be had from its bucket or its image.
MODEL_ACCESS_DENIED: Final = "ModelAccessDenied"
MODEL_NOT_FOUND: Final = "ModelNotFound"
DOWNLOAD_FAILED: Final = "DownloadFailed"
DOWNLOAD_INTERRUPTED: Final = "DownloadInterrupted"

# A container has ended, or an engine hangs.
CRASH_LOOP: Final = "CrashLoop"
OOM_KILLED: Final = "OOMKilled"
ENGINE_EXITED: Final = "EngineExited"
CONTAINER_EXITED: Final = "ContainerExited"
ENGINE_RESTARTED: Final = "EngineRestarted"
CONTAINER_RESTARTED: Final = "ContainerRestarted"
ENGINE_STALLED: Final = "EngineStalled"
ENGINE_UNREACHABLE: Final = "EngineUnreachable"
ENGINE_EJECTED: Final = "EngineEjected"
GROUP_RESTARTED: Final = "GroupRestarted"
NOT_RESTARTED: Final = "NotRestarted"

# A node is lost or drained.
NODE_LOST: Final = "NodeLost"
NODE_DRAINING: Final = "NodeDraining"
NO_SUCCESSOR: Final = "NoSuccessor"

# Routers cannot do their work.
NO_API_KEY: Final = "NoApiKey"
DNS_FAILING: Final = "DnsFailing"

# Rollouts and scaling.
READY: Final = "Ready"
ROLLING_OUT: Final = "RollingOut"
SCALING: Final = "Scaling"
NO_CAPACITY: Final = "NoCapacity"
DEADLINE_EXCEEDED: Final = "DeadlineExceeded"
ROLLED_BACK: Final = "RolledBack"
LOADING_ADAPTERS: Final = "LoadingAdapters"

# A canary.
CANARY: Final = "Canary"
AWAITING_PROMOTION: Final = "AwaitingPromotion"
TOO_LITTLE_TRAFFIC: Final = "TooLittleTraffic"
CANARY_FAILED: Final = "CanaryFailed"

# The conditions Available, KVTransfer and KVOffload.
SERVING: Final = "Serving"
SCALED_TO_ZERO: Final = "ScaledToZero"
WAKING: Final = "Waking"
NO_ENGINE: Final = "NoEngine"
NO_PAIR: Final = "NoPair"
NO_ROUTER: Final = "NoRouter"
ROUTERS_UNREACHABLE: Final = "RoutersUnreachable"
PROVING: Final = "Proving"
PROVEN: Final = "Proven"
PAIR_BROKEN: Final = "PairBroken"
STORED: Final = "Stored"
NOTHING_STORED: Final = "NothingStored"

# Warnings.
SPEC_WARNING: Final = "SpecWarning"
OUTDATED_SPEC: Final = "OutdatedSpec"
DRAIN_TIMEOUT_TOO_LONG: Final = "DrainTimeoutTooLong"
REQUEST_SIZE_TOO_LARGE: Final = "RequestSizeTooLarge"
OUTDATED_SIDECAR: Final = "OutdatedSidecar"
OUTDATED_REGISTRY: Final = "OutdatedRegistry"
OLD_API_KEYS: Final = "OldApiKeys"
SHORT_API_KEY: Final = "ShortApiKey"
API_KEY_IGNORED: Final = "ApiKeyIgnored"
TENANT_WITHOUT_KEY: Final = "TenantWithoutKey"
ADAPTER_FAILED: Final = "AdapterFailed"
FEATURE_OFF: Final = "FeatureOff"
TARGET_MISSED: Final = "TargetMissed"
TARGET_UNREACHABLE: Final = "TargetUnreachable"
ROUTE_REFUSED: Final = "RouteRefused"
MONITOR_REFUSED: Final = "MonitorRefused"

# Normal Events.
NEW_REVISION: Final = "NewRevision"
PROMOTED: Final = "Promoted"
SCALED: Final = "Scaled"
REPAIRED: Final = "Repaired"
KV_TRANSFER_PROVEN: Final = "KVTransferProven"
