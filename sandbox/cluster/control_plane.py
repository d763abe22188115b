"""etcd, the API server and the controller manager: on loopback by themselves, or under the node."""

import base64
import contextlib
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from sandbox.cluster import lifetime
from sandbox.cluster.kubectl import Kubectl
from sandbox.cluster.lifetime import Daemons, free_port
from sandbox.cluster.network import API_SERVICE_IP, NODE_IP, SERVICE_CIDR
from sandbox.install import programs
from sandbox.process import locked, run, wait_until


class ApiServer:
    """A control plane on free loopback ports. It has no node, so pods stay Pending."""

    def __init__(self, name: str) -> None:
        self.state = lifetime.state_root() / f"{name}.api"
        self.kubeconfig = self.state / "kubeconfig"
        self.kubectl = Kubectl(self.kubeconfig)

    def up(self, owner: Path | None = None, *, controllers: bool = True, gates: Sequence[str] = ()) -> None:
        programs.control_plane()
        with locked(self.state.with_suffix(".api-lock")):
            if not lifetime.is_ready(self.state):
                bare = () if controllers else ("--bare",)
                flags = (*bare, *(f"--feature-gates={gate}=true" for gate in gates))
                argv = [sys.executable, "-m", __name__, str(self.state), *flags]
                lifetime.start_afresh(lambda: lifetime.launch(self.state, argv, owner), self._remove)

    @contextlib.contextmanager
    def killed(self) -> Iterator[None]:
        """The API server is dead inside the block, and a new one is ready after it. etcd runs on."""
        try:
            with lifetime.killed(self.state, "kube-apiserver"):
                yield
        finally:
            wait_until(lambda: self.kubectl("get", "--raw=/readyz"), "the API server to be back", interval=1)

    def down(self) -> None:
        self._remove()
        self.state.with_suffix(".api-lock").unlink(missing_ok=True)

    def _remove(self) -> None:
        lifetime.stop(self.state)
        shutil.rmtree(self.state, ignore_errors=True)


def start(
    daemons: Daemons,
    port: int,
    *,
    etcd_data: Path,
    with_node: bool,
    controllers: bool = True,
    flags: Sequence[str] = (),
) -> Kubectl:
    """Start the servers and write `kubeconfig`, which is the same inside and outside a node's network."""
    binaries, state = programs.control_plane(), daemons.state
    etcd, peer = (f"http://127.0.0.1:{free_port(besides=port)}" for _ in range(2))
    daemons.start(
        binaries / "etcd",
        *(f"--data-dir={etcd_data}", "--logger=zap", f"--initial-cluster=default={peer}"),
        *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
    )
    _write_credentials(state, port)
    daemons.start(
        binaries / "kube-apiserver",
        *(f"--etcd-servers={etcd}", f"--secure-port={port}", f"--service-cluster-ip-range={SERVICE_CIDR}"),
        *(
            (f"--advertise-address={NODE_IP}", "--kubelet-preferred-address-types=InternalIP")
            if with_node
            else (
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
            )
        ),
        *("--authorization-mode=RBAC", "--enable-admission-plugins=OwnerReferencesPermissionEnforcement"),
        *("--tls-cert-file=cert.pem", "--tls-private-key-file=key.pem", "--client-ca-file=cert.pem"),
        *("--kubelet-client-certificate=cert.pem", "--kubelet-client-key=key.pem"),
        *("--service-account-key-file=cert.pem", "--service-account-signing-key-file=key.pem"),
        "--service-account-issuer=https://kubernetes.default.svc",
        *flags,
    )
    kubectl = Kubectl(state / "kubeconfig")
    daemons.wait_for(lambda: kubectl.find("namespace", "default"), "the API server")
    daemons.wait_for(lambda: kubectl("get", "--raw=/readyz"), "the API server to be ready")
    if not controllers:
        return kubectl
    daemons.start(
        binaries / "kube-controller-manager",
        *("--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"),
        *("--root-ca-file=cert.pem", "--service-account-private-key-file=key.pem"),
        *(f"--flex-volume-plugin-dir={state}/flex", "--kube-api-qps=200", "--kube-api-burst=400"),
    )
    return kubectl


def _write_credentials(state: Path, port: int) -> None:
    # One self-signed key pair is the CA, every server, the administrator and the token signer.
    names = f"IP:127.0.0.1,IP:{NODE_IP},IP:{API_SERVICE_IP},DNS:kubernetes.default.svc"
    run(
        *(
            programs.control_plane() / "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-days",
            "365",
        ),
        *("-keyout", "key.pem", "-out", "cert.pem", "-subj", "/O=system:masters/CN=admin"),
        *("-addext", "keyUsage=digitalSignature,keyEncipherment,keyCertSign"),
        *("-addext", f"subjectAltName={names}"),
        cwd=state,
    )
    cert, key = (base64.b64encode((state / f"{part}.pem").read_bytes()).decode() for part in ("cert", "key"))
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority-data": cert}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "sandbox",
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "admin"}}],
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"client-certificate-data": cert, "client-key-data": key}}],
    }
    (state / "kubeconfig").touch(mode=0o600)
    (state / "kubeconfig").write_text(yaml.safe_dump(config))


def _main(state: Path, controllers: bool, flags: Sequence[str]) -> None:
    with Daemons(state) as daemons:
        kubectl = start(
            daemons,
            free_port(),
            etcd_data=state / "etcd",
            with_node=False,
            controllers=controllers,
            flags=flags,
        )
        if controllers:
            daemons.wait_for(lambda: kubectl.find("serviceaccount", "default"), "the controller manager")
        daemons.serve()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), "--bare" not in sys.argv, [word for word in sys.argv[2:] if word != "--bare"])
