"""`jaxrl.export`: build the file, check it against the trained policy, and only then write it."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import jax
import jax.export  # older versions do not load it by themselves
import numpy as np
from gymnasium import spaces

from jaxrl.arrays.moments import Moments
from jaxrl.config.unity import release
from jaxrl.errors import ConfigError, JaxrlError, import_extra, suggest
from jaxrl.exports.interface import LOG_PROBS, MASK, MEAN, MEMORY_IN, MEMORY_OUT, STD, Tensors, input_types, tick
from jaxrl.exports.policy import is_export, open_policy
from jaxrl.policy.inputs import ATTENTION, CNN, Input
from jaxrl.policy.model import Model, Weights
from jaxrl.slots.actions import ActionLayout
from jaxrl.slots.spaces import choices_of, shape_of, stored_dtype
from jaxrl.storage.checkpoints import open_checkpoint
from jaxrl.storage.files import check_output_path, write_atomically
from jaxrl.storage.policies import metadata, to_safetensors
from jaxrl.storage.run_config import stored_config

Built = tuple[bytes, Callable[[Tensors], Tensors]]  # the file's bytes, and a function that runs one tick from them
TOLERANCE = 1e-3  # rounding alone stays far below this
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_BIRTH_CHANCE = 0.2
_TIE = 1e-3  # two choices this close may come out either way
_MOST_LIKELY_ACTION = (
    "Its `action` is the most likely one, as in `jaxrl eval --deterministic`. By default `eval` draws actions, which "
    "can score differently. To do the same, draw from `log_probs`, or from `mean` and `std`."
)
_STABLEHLO_EXPIRES = (
    "A StableHLO file expires: a JAX released more than six months after this one may not open it. "
    "For a file that lasts, export to onnx or safetensors."
)


def export(
    run_dir: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    group: str | None = None,
    best: bool = False,
    trust_code: bool = False,
) -> Path:
    """Write one group's policy to a file, after checking that it acts like the trained one, and return the path.

    Args:
        run_dir: The run folder, or one of its checkpoints.
        output: The file to write.
        format: `onnx`, `unity`, `stablehlo` or `safetensors`. The default is the suffix of `output`.
        group: The group whose policy to export. It is required if the run has several.
        best: Use the policy that scored best on `checkpoint.best_by`, instead of the latest.
        trust_code: Allow importing the custom encoders or memory that the run names as `FILE.py:Module`.
    """
    path = check_output_path(output)
    kind = (format or path.suffix[1:]).lower()
    if kind not in FORMATS:
        problem = f"There is no format '{format}'." if format else f"Say which --format {path} is to have."
        raise ConfigError(f"{problem} {suggest(kind, FORMATS)}")
    with _on_the_cpu():
        model, weights = open_policy(run_dir, group, best, trust_code)
        build, source = FORMATS[kind], Path(run_dir).expanduser()
        if kind == "unity" and not is_export(source):
            version = stored_config(open_checkpoint(source).path).unity.package_version
            build = partial(unity_model, package_version=version)
        difference = write_checked(path, build, model, weights)
    print(f"Wrote {path}. Its largest difference from the trained policy, over 100 ticks, is {difference:.1e}.")
    if kind in ("onnx", "stablehlo"):
        print(_MOST_LIKELY_ACTION)
    if kind == "stablehlo":
        print(_STABLEHLO_EXPIRES)
    return path


def write_checked(path: Path, build: Callable[[Model, Weights], Built], model: Model, weights: Weights) -> float:
    with _on_the_cpu(), jax.default_matmul_precision("highest"):
        data, run = build(model, weights)
        absent = (LOG_PROBS, MEAN, STD) * (getattr(build, "func", build) is unity_model)
        difference = largest_difference(model, weights, run, absent=absent)
    if not difference <= TOLERANCE:
        raise JaxrlError(f"The export differs from the trained policy by {difference:.1e}, so {path} was not written.")
    write_atomically(path, data)
    return difference


def _on_the_cpu() -> AbstractContextManager[object]:
    """Exports are checked on the CPU, since an accelerator's rounding would show as a difference."""
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.default_device(jax.local_devices(backend="cpu")[0] if has_cpu else None)


def _onnx(model: Model, weights: Weights) -> Built:
    onnx_policy = import_extra("jaxrl.exports.onnx.policy", "onnx onnxruntime")
    data = onnx_policy.to_bytes(model, weights)
    return data, onnx_policy.runner(data)


def unity_model(model: Model, weights: Weights, package_version: str | None = None) -> Built:
    onnx_unity = import_extra("jaxrl.exports.onnx.unity", "onnx onnxruntime")
    for_barracuda = () < release(package_version) < (3,)
    data = onnx_unity.to_bytes(model, weights, for_barracuda)
    return data, onnx_unity.runner(data, model, for_barracuda)


def _stablehlo(model: Model, weights: Weights) -> Built:
    """A serialised `jax.export` program, with the weights as constants."""

    def for_one(inputs: Tensors) -> Tensors:
        outputs = tick(model, weights, {name: array[None] for name, array in inputs.items()})
        return {name: array[0] for name, array in outputs.items()}

    scope = jax.export.SymbolicScope()
    types = {
        name: jax.ShapeDtypeStruct(jax.export.symbolic_shape(",".join(map(str, shape)), scope=scope), dtype)
        for name, (shape, dtype) in input_types(model).items()
    }
    # Mapped over agents, so that no encoder, the user's included, meets a batch size that is not a number.
    exported = jax.export.export(jax.jit(jax.vmap(for_one)), platforms=_PLATFORMS)(types)
    # The format has no other field for text.
    data = bytes(dataclasses.replace(exported, fun_name=metadata(model)).serialize())
    return data, jax.jit(jax.export.deserialize(bytearray(data)).call)


def _safetensors(model: Model, weights: Weights) -> Built:
    data = to_safetensors(model, weights)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "policy.safetensors").write_bytes(data)
        model, weights = open_policy(path, None, False, trust_code=True)
    return data, partial(jax.jit(partial(tick, model)), weights)


FORMATS = {"onnx": _onnx, "unity": unity_model, "stablehlo": _stablehlo, "safetensors": _safetensors}


def largest_difference(
    model: Model,
    weights: Weights,
    exported: Callable[[Tensors], Tensors],
    batch: int = 7,
    ticks: int = 100,
    absent: Collection[str] = (),
) -> float:
    """The largest error in any output that is not `absent`, relative above 1. Each side carries its own memory."""
    rng, trained, types = np.random.default_rng(0), jax.jit(partial(tick, model)), input_types(model)
    memories, largest = [np.zeros((batch, model.memory_sizes[0]), np.float32)] * 2, 0.0
    for _ in range(ticks):
        inputs = {
            name: _random_observations(rng, part, weights.obs_moments.get(name), batch)
            for name, part in model.inputs.items()
            if name in types
        }
        if MASK in types:
            inputs[MASK] = (rng.random((batch, model.group.actions.mask_width)) < 0.7).astype(np.float32)
        continues = rng.random((batch, 1)) >= np.linspace(_BIRTH_CHANCE, 0, batch)[:, None]  # short lives and long
        expected = jax.device_get(trained(weights, inputs | {MEMORY_IN: memories[0] * continues}))
        actual = jax.device_get(exported(inputs | {MEMORY_IN: memories[1] * continues}))
        actual |= {name: expected[name] for name in absent if name in expected}
        memories = [expected[MEMORY_OUT], actual[MEMORY_OUT]]
        largest = max(largest, _difference(expected, actual, model.group.actions))
    return largest


def _difference(expected: Tensors, actual: Tensors, layout: ActionLayout) -> float:
    largest, is_clear = 0.0, _has_no_tie(expected, layout)
    for name, reference in expected.items():
        if not reference.size:
            continue
        if name not in actual or actual[name].shape != reference.shape:
            return np.inf
        error = np.abs(actual[name] - reference.astype(np.float64)) / np.maximum(np.abs(reference), 1)
        error = error[is_clear] if np.issubdtype(reference.dtype, np.integer) else error
        largest = max(largest, np.nan_to_num(error, nan=np.inf).max(initial=0))
    return float(largest)


def _has_no_tie(outputs: Tensors, layout: ActionLayout) -> np.ndarray:
    is_clear = np.ones(len(outputs[MEMORY_OUT]), bool)
    for log_probs in layout.in_blocks(outputs[LOG_PROBS], -np.inf, np) if layout.branches else ():
        is_clear &= ((log_probs > log_probs.max(-1, keepdims=True) - _TIE).sum(-1) == 1).all(-1)
    if layout.continuous_size:  # an integer Box is rounded
        is_clear &= (np.abs(outputs[MEAN] % 1 - 0.5) > _TIE).all(-1)
    return is_clear


def _random_observations(rng: np.random.Generator, part: Input, moments: Moments | None, batch: int) -> np.ndarray:
    """Random observations, distributed like those that the policy was trained on."""
    space, shape = part.space, (batch, *shape_of(part.space))
    if not isinstance(space, spaces.Box):
        sizes, starts = choices_of(space)
        return (starts + rng.integers(sizes, size=(batch, len(sizes)))).reshape(shape).astype(np.int32)
    if space.dtype == np.uint8:
        values = rng.integers(space.low, space.high, shape, endpoint=True).astype(float)
    else:
        mean, std = np.array((0.0, 1.0) if moments is None else (moments.mean, np.sqrt(moments.variance)))
        if part.form == CNN and moments is not None:
            by_channel = [1 if axis in part.axes[:2] else size for axis, size in enumerate(shape[1:])]
            mean, std = mean.reshape(by_channel), std.reshape(by_channel)
        values = np.ones(shape)
        features = values[..., :-1] if part.is_sequence else values
        features[...] = mean + std * rng.normal(size=features.shape)
    if part.form == ATTENTION:
        values *= rng.random((*shape[:2], 1)) < rng.random((batch, 1, 1)) ** 2
    return values.astype(stored_dtype(space))
