"""What a run was made with: a line for each time that it starts or resumes."""

import json
import platform
import shlex
import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path

import jax

from jaxrl.runtime import cluster
from jaxrl.runtime.devices import describe_device
from jaxrl.storage.file_names import STARTS_FILE
from jaxrl.storage.whole_files import write_whole
from jaxrl.versions import installed


def note_start(folder: Path, update: int = 0, package: str = "", devices: int = 1) -> None:
    path = folder / STARTS_FILE
    line = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "after_update": update,
        "command": shlex.join(sys.orig_argv),
        "versions": installed() | _versions_of(package),
        "device": describe_device(jax.config.values["jax_default_device"] or jax.local_devices()[0]),
        "devices": devices,
        "processes": cluster.process_count(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    write_whole(path, (path.read_bytes() if path.is_file() else b"") + json.dumps(line).encode() + b"\n")


@cache
def _versions_of(package: str) -> dict[str, str | None]:
    """Of whatever installed it. A script or a file has none."""
    if not package or package.startswith("_") or package == "jaxrl":
        return {}
    with suppress(metadata.PackageNotFoundError):  # the search below reads every installed package's list of files
        return {package: metadata.version(package)}
    return {name: metadata.version(name) for name in metadata.packages_distributions().get(package, ())}
