"""`jaxrl.export`: build the file, hold it to the trained policy, and only then write it."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax

from jaxrl.deploy.exports import stablehlo
from jaxrl.deploy.exports.interface import LOG_PROBS, MEAN, STD, Tensors, tick
from jaxrl.deploy.exports.verify import largest_difference
from jaxrl.deploy.stored import open_policy
from jaxrl.errors import ConfigError, JaxrlError, import_extra, suggest
from jaxrl.policy.model import Model, Weights
from jaxrl.storage import policy_file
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
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    # An accelerator's own rounding would show as a difference.
    with jax.default_device(jax.local_devices(backend="cpu")[0] if has_cpu else None):
        model, weights = open_policy(run_dir, group, best, trust_code)
        difference = write_checked(path, FORMATS[kind], model, weights)
    print(f"Wrote {path}. Its largest difference from the trained policy, over 100 ticks, is {difference:.1e}.")
    return path


def write_checked(path: Path, build: Callable[[Model, Weights], Built], model: Model, weights: Weights) -> float:
    with jax.default_matmul_precision("highest"):
        data, run = build(model, weights)
        difference = largest_difference(model, weights, run, absent=(LOG_PROBS, MEAN, STD) * (build is _unity))
    if not difference <= TOLERANCE:
        raise JaxrlError(f"The export differs from the trained policy by {difference:.1e}, so {path} was not written.")
    write_whole(path, data)
    return difference


def _onnx(model: Model, weights: Weights) -> Built:
    onnx_policy = import_extra("jaxrl.deploy.exports.onnx_policy", "onnx onnxruntime")
    data = onnx_policy.to_bytes(model, weights)
    return data, onnx_policy.runner(data)


def _unity(model: Model, weights: Weights) -> Built:
    onnx_unity = import_extra("jaxrl.deploy.exports.onnx_unity", "onnx onnxruntime")
    data = onnx_unity.to_bytes(model, weights)
    return data, onnx_unity.runner(data, model)


def _stablehlo(model: Model, weights: Weights) -> Built:
    data = stablehlo.to_bytes(model, weights)
    return data, stablehlo.runner(data)


def _safetensors(model: Model, weights: Weights) -> Built:
    data = policy_file.to_bytes(model, weights)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "policy.safetensors").write_bytes(data)
        model, weights = open_policy(path, None, False, trust_code=True)
    return data, partial(jax.jit(partial(tick, model)), weights)


FORMATS = {"onnx": _onnx, "unity": _unity, "stablehlo": _stablehlo, "safetensors": _safetensors}
