"""`tandem validate`: exit 0, or 1 and print every error with its file and line."""

import argparse
import contextlib
import dataclasses
import json
import os
import re
from pathlib import Path

from tandem.api.faults import Fault
from tandem.cli.files import manifests
from tandem.cli.files.manifests import Manifest
from tandem.cli.table import printable, table
from tandem.fit.memory import PoolFit, size
from tandem.fit.survey import Survey
from tandem.units import QUANTITY, amount


def configure(parser: argparse.ArgumentParser) -> None:
    manifests.add_arguments(parser)
    parser.add_argument("-o", "--output", choices=("text", "json"), default="text")
    parser.add_argument(
        "--fit",
        action="store_true",
        help="also check that the model fits, from its config.json and the sizes of its files",
    )
    parser.add_argument(
        "--gpu-memory",
        metavar="SIZE",
        type=_memory,
        help="of one GPU, such as 80Gi (default: from gpu.product); implies --fit",
    )
    parser.add_argument(
        "--model-dir",
        metavar="FOLDER",
        type=_folder,
        help="read the model here instead of at model.uri, as for pvc://; implies --fit",
    )


def run(args: argparse.Namespace) -> int:
    loaded = manifests.load(args.files, recursive=args.recursive)
    survey = (
        Survey(args.gpu_memory, args.model_dir) if args.fit or args.gpu_memory or args.model_dir else None
    )
    results: list[tuple[Manifest, bool, list[PoolFit]]] = []
    for manifest in loaded.manifests:
        pools, faults = _fit(survey, manifest) if survey else ([], [])
        loaded.findings.extend(map(manifest.finding, faults))
        valid = bool(manifest.service or manifest.endpoint) and all(
            fault.severity != "error" for fault in faults
        )
        results.append((manifest, valid, pools))
    if args.output == "json":
        services = [_entry(*result) for result in results if not result[0].is_endpoint]
        endpoints = [_entry(*result) for result in results if result[0].is_endpoint]
        findings = [dataclasses.asdict(each) for each in loaded.findings]
        found = {"valid": loaded.valid, "services": services, "endpoints": endpoints, "findings": findings}
        print(json.dumps(found, indent=2))
    else:
        manifests.report(loaded.findings)
        for manifest, valid, pools in results:
            if valid or pools:
                verdict = f"{manifest.name} {'is valid' if valid else 'cannot run as it is'}"
                is_unknown = survey and manifest.service and not pools
                verdict += ", but whether its model fits is not known" if is_unknown else ""
                print(printable([f"{manifest.document.file}: {verdict}", *_table(pools)]))
    return 0 if loaded.valid else 1


def _fit(survey: Survey, manifest: Manifest) -> tuple[list[PoolFit], list[Fault]]:
    if manifest.service:
        return survey.of(manifest.service)
    # Try to report memory errors along with the others, though sizing an invalid spec may fail.
    with contextlib.suppress(Exception):
        if manifest.draft:
            return survey.of(manifest.draft)
    return [], []


def _entry(manifest: Manifest, valid: bool, pools: list[PoolFit]) -> dict[str, object]:
    fit = {
        pool.role: {
            "gpus": pool.gpus,
            "gpuMemoryBytes": pool.memory,
            "weightBytesPerGpu": pool.weights,
            "kvBytesPerGpu": pool.cache,
            "kvBytesPerTokenPerGpu": pool.token,
            "maxLength": pool.length,
            "fullLengthRequests": pool.requests,
        }
        for pool in pools
    }
    place = {"file": manifest.document.file, "line": manifest.document.line_of()}
    return place | {"name": manifest.name, "valid": valid} | ({"fit": fit} if fit else {})


def _table(pools: list[PoolFit]) -> list[str]:
    each = "/GPU" if any(pool.gpus for pool in pools) else ""
    sizes = (name + each for name in ("MEMORY", "WEIGHTS", "KV", "KV BYTES/TOKEN"))
    header = ("POOL", "GPUS", *sizes, "LENGTH", "REQUESTS")
    rows = [
        (
            pool.role,
            pool.gpus,
            *map(size, (pool.memory, pool.weights, pool.cache)),
            pool.token,
            pool.length,
            pool.requests,
        )
        for pool in pools
    ]
    return [f"  {line}" for line in table(header, rows)] if pools else []


def _folder(text: str) -> Path:
    if not os.path.isdir(text):  # noqa: PTH112 - Path.is_dir raises without permission
        raise argparse.ArgumentTypeError(
            f"{text!r} is no folder; name the one with config.json or the GGUF file"
        )
    return Path(text)


def _memory(text: str) -> int:
    # A card sold as 80GB or 80G holds about 80 GiB.
    quantity = re.sub(r" ?([MGT])i?B?$", lambda unit: f"{unit[1].upper()}i", text, flags=re.IGNORECASE)
    if not re.fullmatch(QUANTITY, quantity) or not 1 << 20 <= amount(quantity) <= 1 << 50:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no GPU's memory; write a size with its unit, such as 80Gi"
        )
    return int(amount(quantity))
