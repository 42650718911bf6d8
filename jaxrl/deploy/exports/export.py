"""`jaxrl.export`: build the file, hold it to the trained policy, and only then write it."""

import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import jax

from jaxrl.config.unity import release
from jaxrl.deploy.exports import stablehlo
from jaxrl.deploy.exports.interface import LOG_PROBS, MEAN, STD, Tensors, tick
from jaxrl.deploy.exports.verify import largest_difference
from jaxrl.deploy.stored import is_export, open_policy
from jaxrl.errors import ConfigError, JaxrlError, import_extra, suggest
from jaxrl.policy.model import Model, Weights
from jaxrl.storage import policy_file
from jaxrl.storage.checkpoints import open_given
from jaxrl.storage.run_config import stored_config
from jaxrl.storage.whole_files import checked_output, write_whole

Built = tuple[bytes, Callable[[Tensors], Tensors]]  # the file, and one tick as it plays it
TOLERANCE = 1e-3  # rounding alone stays far below this


def export(
    run_dir: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    group: str | None = None,
    best: bool = False,
    trust_code: bool = False,
) -> Path:
    """Write one group's policy to a file, and return its path.

    Args:
        run_dir: The run folder, or one of its checkpoints.
        output: The file to write.
        format: `onnx`, `unity`, `stablehlo` or `safetensors`. By default it is the file's suffix.
        group: Whose policy, if the run has several groups.
        best: Take the best policy by `checkpoint.best_by`, instead of the latest.
        trust_code: Allow importing the encoders and the memory that the run names as `FILE.py:Module`.
    """
    path = checked_output(output)
    kind = (format or path.suffix[1:]).lower()
    if kind not in FORMATS:
        problem = f"There is no format '{format}'." if format else f"Say which --format {path} is to have."
        raise ConfigError(f"{problem} {suggest(kind, FORMATS)}")
    with _on_the_cpu():
        model, weights = open_policy(run_dir, group, best, trust_code)
        difference = write_checked(path, _unity_for(run_dir) if kind == "unity" else FORMATS[kind], model, weights)
    print(f"Wrote {path}. Its largest difference from the trained policy, over 100 ticks, is {difference:.1e}.")
    return path


def write_checked(path: Path, build: Callable[[Model, Weights], Built], model: Model, weights: Weights) -> float:
    with _on_the_cpu(), jax.default_matmul_precision("highest"):
        data, run = build(model, weights)
        absent = (LOG_PROBS, MEAN, STD) * (getattr(build, "func", build) is unity_model)
        difference = largest_difference(model, weights, run, absent=absent)
    if not difference <= TOLERANCE:
        raise JaxrlError(f"The export differs from the trained policy by {difference:.1e}, so {path} was not written.")
    write_whole(path, data)
    return difference


def _on_the_cpu() -> AbstractContextManager[object]:
    """An accelerator's own rounding would show as a difference."""
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.default_device(jax.local_devices(backend="cpu")[0] if has_cpu else None)


def _unity_for(run_dir: str | os.PathLike[str]) -> Callable[[Model, Weights], Built]:
    path = Path(run_dir).expanduser()
    version = None if is_export(path) else stored_config(open_given(path).path).unity.package_version
    return partial(unity_model, package_version=version)


def _onnx(model: Model, weights: Weights) -> Built:
    onnx_policy = import_extra("jaxrl.deploy.exports.onnx_policy", "onnx onnxruntime")
    data = onnx_policy.to_bytes(model, weights)
    return data, onnx_policy.runner(data)


def unity_model(model: Model, weights: Weights, package_version: str | None = None) -> Built:
    onnx_unity = import_extra("jaxrl.deploy.exports.onnx_unity", "onnx onnxruntime")
    for_barracuda = () < release(package_version) < (3,)
    data = onnx_unity.to_bytes(model, weights, for_barracuda)
    return data, onnx_unity.runner(data, model, for_barracuda)


def _stablehlo(model: Model, weights: Weights) -> Built:
    data = stablehlo.to_bytes(model, weights)
    return data, stablehlo.runner(data)


def _safetensors(model: Model, weights: Weights) -> Built:
    data = policy_file.to_bytes(model, weights)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "policy.safetensors").write_bytes(data)
        model, weights = open_policy(path, None, False, trust_code=True)
    return data, partial(jax.jit(partial(tick, model)), weights)


FORMATS = {"onnx": _onnx, "unity": unity_model, "stablehlo": _stablehlo, "safetensors": _safetensors}
