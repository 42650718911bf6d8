"""The `unity` section of a config."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from jaxrl.config.values import Count, Positive, Section, Whole, Word

UNITY = "unity:"  # how an `env.id` begins
EDITOR = "unity:editor"
PLAYER_LOGS = "run_logs"  # in the run's folder
BUILD_SUFFIXES = (".x86_64", ".x86", ".exe", ".app")
_NATIVE_SUFFIXES = {"win32": (".exe",), "darwin": (".app",)}

Port = Annotated[Count, Field(lt=2**16)]
Int32 = Annotated[int, Field(ge=-1, lt=2**31)]
Words = Annotated[list[str], BeforeValidator(lambda v: [str(word) for word in v] if isinstance(v, list) else v or [])]


class UnityConfig(Section):
    buffer_size: Count | None = None
    """Decisions of the busiest behaviour between updates. It is converted to a `ppo.rollout_length`, from the scene's
    rate of decisions at the start, and the run's `config.yaml` stores that length."""
    padded_to: Count | None = None
    """With memory, ML-Agents pads each life to a multiple of this and counts the padding. To update as often, jaxrl
    divides `buffer_size` and `ppo.minibatch_size` by up to 4, according to the lives seen at the start."""
    model_every: Count | None = None
    """Also write `BEHAVIOUR/BEHAVIOUR-DECISIONS.onnx` at this interval, in a behaviour's decisions, and at the end. The
    last `checkpoint.keep` of these files are kept."""
    package_version: Annotated[str | None, BeforeValidator(lambda v: v if v is None else str(v))] = None
    """The scene's version of `com.unity.ml-agents`, which a run records for its [model](unity.md#the-model-file)."""
    float_images: Annotated[Literal["auto", "declared"], Word] = "auto"
    """Packages 3.0.0 to 4.0.0 declare uncompressed images as channels first, but send them channels last. `auto`
    corrects for that. `declared` does not: it suits a fixed package, and runs of format version 1 keep it."""
    sac_as_ppo: bool = False
    """If a trainer config asks for SAC, train those behaviours with PPO and ML-Agents' PPO defaults instead."""
    args: Words = []
    """Extra command-line arguments for a build."""
    no_graphics: bool = False
    """Start builds without rendering. Cameras then see nothing."""
    time_scale: Positive = 20
    """Unity's `Time.timeScale`."""
    width: Int32 = 84
    """The width of a build's window, in pixels."""
    height: Int32 = 84
    """The height of a build's window, in pixels."""
    quality_level: Int32 = 5
    """The index for `QualitySettings.SetQualityLevel`."""
    target_frame_rate: Int32 = -1
    """Unity's `Application.targetFrameRate`."""
    capture_frame_rate: Int32 = 60
    """Unity's `Time.captureFramerate`."""
    num_areas: Annotated[Whole, Field(ge=1, lt=2**31)] = 1
    """How many areas a Training Area Replicator makes."""
    reset_on_lesson: bool = False
    """Reset the scene when a lesson changes, for one that reads its parameters only in `OnEnvironmentReset`."""
    host: str = "127.0.0.1"
    """The address to listen on. The protocol has no authentication, so whoever can reach it can play the scene."""
    editor_port: Port = 5004
    """The port that the Editor connects to, as set in its ML-Agents project settings."""
    base_port: Port | None = None
    """Builds use the first free ports from this one on. With `null` the operating system chooses."""
    timeout: Positive = 60
    """Seconds to wait for a build to connect, and for each of its requests. The Editor has no time limit."""


def release(package_version: str | None) -> tuple[int, ...]:
    """`3.0.0-exp.1` as (3, 0, 0). It is empty if unknown."""
    return tuple(map(int, re.findall(r"\d+", package_version or "")[:3]))


def spellings(path: Path) -> list[Path]:
    """What may be meant by a build's path. As for `mlagents-learn`, this system's suffix wins over another's."""
    bare = path.with_suffix("") if path.suffix in BUILD_SUFFIXES else path
    native = _NATIVE_SUFFIXES.get(sys.platform, BUILD_SUFFIXES[:2])
    suffixes = dict.fromkeys(
        [*({path.suffix} & set(native)), *native, str(path).removeprefix(str(bare)), *BUILD_SUFFIXES]
    )
    return [Path(f"{stem}{suffix}") for stem in (bare, bare / bare.absolute().name) for suffix in suffixes] + [bare]


def pin_build(env_id: object, folders: Iterable[Path]) -> object:
    """Make a build's path absolute, from the first of `folders` that has it, so that a run opens from anywhere."""
    if not isinstance(env_id, str) or not env_id.startswith(UNITY) or env_id.lower() == EDITOR:
        return env_id
    for path in (folder / Path(env_id.removeprefix(UNITY)).expanduser() for folder in folders):
        if any(spelling.exists() for spelling in spellings(path)):
            return f"{UNITY}{path.absolute()}"
    return env_id
