"""What all parts of one router or sidecar share: its flags, settings, keys, clock and metrics."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tandem.proxy.auth import Keyring
from tandem.proxy.clock import AwakeClock
from tandem.proxy.live import LiveFile
from tandem.proxy.metrics import Metrics
from tandem.state import Settings, Tenant, read_settings


@dataclass(frozen=True)
class Options:
    """The flags that `tandem router` and `tandem sidecar` have in common."""

    listen: tuple[str, int]
    members: tuple[tuple[str, int], ...] = ()
    service_uid: str = ""
    pod: str = ""
    prefill_service: str = ""
    settings: Path | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)  # flags, which win over the file
    api_keys: Path | None = None
    other_api_keys: Path | None = None


class Runtime:
    def __init__(self, program: str, options: Options) -> None:
        self.options = options
        self.clock = AwakeClock()
        self.name = os.urandom(6).hex().encode()  # of this process, among its peers
        self.metrics = Metrics(program)
        self.keys = Keyring(options.api_keys, options.other_api_keys, is_entry_point=program != "sidecar")
        self._file = LiveFile(options.settings, read_settings) if options.settings else None
        self.settings = self._merged_settings()
        self.keys.reload(self.settings.key_files)
        self._listed: tuple[Tenant, ...] = ()
        self._tenants: dict[str, Tenant] = {}

    def reload(self) -> None:
        if self._file and self._file.reload():
            self.settings = self._merged_settings()
        self.keys.reload(self.settings.key_files)

    def tenant(self, name: str) -> Tenant:
        if self._listed is not self.settings.tenants:
            self._listed = self.settings.tenants
            self._tenants = {each.name: each for each in self._listed}
        return self._tenants.get(name) or Tenant(name)

    def _merged_settings(self) -> Settings:
        from_file = self._file.value if self._file else Settings()
        return msgspec.structs.replace(from_file, **self.options.overrides)
