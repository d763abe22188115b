"""Starts each contender in front of the same engines, on loopback."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec

from bench import install
from bench.rig import HOST, Rig, free_port
from bench.upstream import SERVICE
from sandbox.install import history, native, programs
from sandbox.process import CHECKOUT
from tandem.state import Phase, RouterState, Settings, Tenant, Upstream, Verdict

TANDEM, VLLM, SGLANG, SMG, HAPROXY = "tandem", "vllm-router", "sglang-router", "smg", "haproxy"
NO_RESUME = "tandem-no-resume"  # with `router.resume: false`
BASELINE_PREFIX = f"{TANDEM}@"  # followed by a commit
RUST = (VLLM, SGLANG, SMG)
API_KEY = "bench-0123456789abcdef0123456789abcdef"


@dataclass(frozen=True)
class Engines:
    decode: Sequence[int]
    prefill: Sequence[int] = ()
    kind: str = "vllm"
    slots: int = 1024
    sidecars: bool = False  # if not, the engines serve a sidecar's /state themselves
    routers: int = 1  # of Tandem's; a peer always has the advantage of seeing all the traffic
    tenants: int = 0  # further ones, each with a key and limits that it never reaches
    is_endpoint: bool = False  # Tandem runs as an endpoint, and each engine stands for a service's routers


@dataclass(frozen=True)
class Front:
    ports: list[int]
    routers: list[int]  # process ids, as are the next
    sidecars: list[int] = field(default_factory=list)


def tenant_key(number: int) -> str:
    return f"{number:04}-{API_KEY[5:]}"


def model_name(number: int) -> str:
    return f"m{number:04}"


def _addresses(ports: Sequence[int]) -> list[str]:
    return [f"{HOST}:{port}" for port in ports]


def _tandem(rig: Rig, engines: Engines, source: Path = CHECKOUT, *, resume: bool = True) -> Front:
    settings, keys = rig.directory / "settings.json", rig.directory / "api-keys"
    tenants = tuple(Tenant(f"t{n}", 0, 1, 1 << 30, 1000) for n in range(engines.tenants))
    behind = engines.decode if engines.is_endpoint else ()
    services = tuple(Upstream(HOST, port, (model_name(number),)) for number, port in enumerate(behind))
    settings.write_bytes(msgspec.json.encode(Settings(resume=resume, tenants=tenants, services=services)))
    own = f"bench: {API_KEY}" if source == CHECKOUT else API_KEY  # the first release has no names
    keys.write_text("\n".join([own, *(f"t{n}: {tenant_key(n)}" for n in range(engines.tenants))]))
    upstreams = [*engines.prefill, *engines.decode]
    members = [free_port() for _ in upstreams] if engines.sidecars else upstreams
    env = {"PYTHONPATH": str(native.library(source))}

    def start(command: str, port: int, *flags: object) -> int:
        return rig.start(
            command,
            *(programs.runtime(), "-m", "tandem", command, "--listen", f"{HOST}:{port}"),
            *(["--endpoint"] if engines.is_endpoint else ["--members", ",".join(_addresses(members))]),
            *("--service-uid", SERVICE),
            *("--pod", f"{command}-{port}", "--settings", settings, "--api-keys", keys, *flags),
            env=env,
        )

    sidecars = []
    for port, upstream in zip(members, upstreams, strict=True) if engines.sidecars else ():
        run_directory = rig.directory / f"run-{port}"
        run_directory.mkdir(exist_ok=True)
        role = "prefill" if upstream in engines.prefill else "decode"
        flags = ("--engine", engines.kind, "--role", role, "--upstream", f"{HOST}:{upstream}")
        sidecars.append(
            start("sidecar", port, *flags, "--max-sequences", engines.slots, "--run-dir", run_directory)
        )

    def usable(page: object) -> bool:
        states = [member.state for member in msgspec.convert(page, RouterState).members]
        proven = {pair.prefill for state in states for pair in state.pairs if pair.verdict == Verdict.PROVEN}
        ready = [state for state in states if state.phase == Phase.READY]
        return len(ready) == len(members) and len(proven) == len(engines.prefill)

    ports = [free_port() for _ in range(engines.routers)]
    routers = [start("router", port) for port in ports]
    for port in ports:
        rig.wait(port + 1, "/state", None if engines.is_endpoint else usable)
    return Front(ports, routers, sidecars)


def _rust(rig: Rig, engines: Engines, name: str, program: Sequence[str], split_flag: str) -> Front:
    port = free_port()
    prefill, decode = (
        [f"http://{each}" for each in _addresses(p)] for p in (engines.prefill, engines.decode)
    )
    if prefill:
        workers = [split_flag, *(word for url in prefill for word in ("--prefill", url))]
        workers += [word for url in decode for word in ("--decode", url)]
    else:
        workers = ["--worker-urls", *decode]
    pid = rig.start(
        name,
        *(install.routers() / program[0], *program[1:], "--policy", "cache_aware", *workers),
        *("--host", HOST, "--port", port, "--prometheus-host", HOST, "--prometheus-port", port + 1),
        *("--log-level", "error", "--worker-startup-check-interval", 1),
        env={"HF_HUB_OFFLINE": "1"},
    )
    count = len(prefill) + len(decode)
    rig.wait(port, "/workers", lambda page: sum(each["is_healthy"] for each in page["workers"]) == count)
    return Front([port], [pid])


def _vllm_router(rig: Rig, engines: Engines) -> Front:
    return _rust(rig, engines, VLLM, ["vllm-router"], "--vllm-pd-disaggregation")


def _sglang_router(rig: Rig, engines: Engines) -> Front:
    return _rust(rig, engines, SGLANG, ["python", "-m", "sglang_router.launch_router"], "--pd-disaggregation")


def _smg(rig: Rig, engines: Engines) -> Front:
    program = ["python", "-m", "smg.launch_router", "--disable-tokenizer-autoload"]
    return _rust(rig, engines, SMG, program, "--pd-disaggregation")


_HAPROXY = """global
    maxconn 4096
    nbthread 1
defaults
    mode http
    timeout connect 10s
    timeout client 300s
    timeout server 300s
listen bench
    bind {address}
    balance roundrobin
    http-reuse always
"""


def _haproxy(rig: Rig, engines: Engines) -> Front:
    port, config, prefix = free_port(), rig.directory / "haproxy.cfg", install.haproxy()
    servers = "".join(f"    server engine-{each} {HOST}:{each}\n" for each in engines.decode)
    config.write_text(_HAPROXY.format(address=f"{HOST}:{port}") + servers)
    libraries = ":".join(map(str, (prefix / "usr/lib", *prefix.glob("usr/lib/*-linux-gnu"))))
    pid = rig.start(HAPROXY, prefix / "usr/sbin/haproxy", "-f", config, env={"LD_LIBRARY_PATH": libraries})
    rig.wait(port, "/health")
    return Front([port], [pid])


_START: dict[str, Callable[[Rig, Engines], Front]] = {
    TANDEM: _tandem,
    NO_RESUME: partial(_tandem, resume=False),
    VLLM: _vllm_router,
    SGLANG: _sglang_router,
    SMG: _smg,
    HAPROXY: _haproxy,
}


def start_contender(name: str, rig: Rig, engines: Engines) -> Front:
    if name.startswith(BASELINE_PREFIX):
        return _tandem(rig, engines, history.source(name.removeprefix(BASELINE_PREFIX)))
    return _START[name](rig, engines)
