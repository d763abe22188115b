"""Writes a small one-layer OCI image. No registry, daemon or root is needed."""

import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

_MEDIA_TYPE = "application/vnd.oci.image."


@dataclass(frozen=True)
class Image:
    reference: str
    entrypoint: tuple[str, ...]
    files: Mapping[str, bytes] = field(default_factory=dict)  # scripts and ELF files are executable
    links: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    user: str = ""

    def write(self, path: Path) -> None:
        with tarfile.open(path, "w") as archive:

            def blob(kind: str, content: bytes) -> dict[str, object]:
                digest = hashlib.sha256(content).hexdigest()
                _add(archive, f"blobs/sha256/{digest}", content)
                return {"mediaType": _MEDIA_TYPE + kind, "digest": f"sha256:{digest}", "size": len(content)}

            layer = blob("layer.v1.tar", self._layer())
            env = [f"{name}={value}" for name, value in self.env.items()]
            settings = {
                "os": "linux",
                "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
                "config": {"Entrypoint": self.entrypoint, "Env": env, "User": self.user},
                "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
            }
            config = blob("config.v1+json", _json(settings))
            manifest = blob(
                "manifest.v1+json", _json({"schemaVersion": 2, "config": config, "layers": [layer]})
            )
            manifest["annotations"] = {"io.containerd.image.name": self.reference}
            _add(archive, "index.json", _json({"schemaVersion": 2, "manifests": [manifest]}))
            _add(archive, "oci-layout", _json({"imageLayoutVersion": "1.0.0"}))

    def _layer(self) -> bytes:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as layer:
            parents = {str(p) for name in (*self.files, *self.links) for p in PurePosixPath(name).parents}
            for name in sorted((parents | {"/tmp", "/root"}) - {"/"}):
                _add(layer, name, type=tarfile.DIRTYPE, mode=0o1777 if name == "/tmp" else 0o755)
            for name, content in sorted(self.files.items()):
                _add(layer, name, content, mode=0o755 if content.startswith((b"#!", b"\x7fELF")) else 0o644)
            for name, target in self.links.items():
                _add(layer, name, type=tarfile.SYMTYPE, linkname=target)
        return buffer.getvalue()


def _json(value: object) -> bytes:
    return json.dumps(value).encode()


def _add(archive: tarfile.TarFile, name: str, content: bytes = b"", **fields: object) -> None:
    info = tarfile.TarInfo(name.lstrip("/"))
    info.size = len(content)
    for key, value in fields.items():
        setattr(info, key, value)
    archive.addfile(info, io.BytesIO(content))
