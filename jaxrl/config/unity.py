"""The `unity` section of a config."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from jaxrl.config.section import Section
from jaxrl.config.values import Count, Positive, Whole

UNITY = "unity:"  # how an `env.id` begins
EDITOR = "unity:editor"
BUILD_SUFFIXES = (".x86_64", ".x86", ".exe", ".app")

Port = Annotated[Count, Field(lt=2**16)]
Int32 = Annotated[int, Field(ge=-1, lt=2**31)]
Words = Annotated[list[str], BeforeValidator(lambda v: [str(word) for word in v] if isinstance(v, list) else v or [])]


class UnityConfig(Section):
    buffer_size: Count | None = None
    """Decisions of the busiest behaviour between updates. It sets `ppo.rollout_length` from how fast the scene
    decides at the start."""
    padded_to: Count | None = None
    """With memory, ML-Agents pads each life to a multiple of this, and counts the padding in its buffer and batch. So
    `buffer_size` and `ppo.minibatch_size` shrink once, by up to four times, to suit the lives seen at the start."""
    args: Words = []
    """More command-line arguments for a build."""
    no_graphics: bool = False
    """Start builds without rendering. Cameras then see nothing."""
    time_scale: Positive = 20
    """Unity's `Time.timeScale`."""
    width: Int32 = 84
    """Of a build's window."""
    height: Int32 = 84
    """Of a build's window."""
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
    """The port that the Editor dials, as in its ML-Agents project settings."""
    base_port: Port | None = None
    """Builds take the first free ports from here on. With `null` the system chooses."""
    timeout: Positive = 60
    """Seconds for a build to connect, and to ask for each decision. The Editor is waited for without limit."""


def pin_build(env_id: Any, folders: Iterable[Path]) -> Any:
    """Make a build's path absolute, from the first of `folders` that has it, so that a run opens from anywhere."""
    if not str(env_id).startswith(UNITY) or env_id.lower() == EDITOR:
        return env_id
    for path in (folder / Path(env_id.removeprefix(UNITY)).expanduser() for folder in folders):
        if any(Path(f"{path}{suffix}").exists() for suffix in ("", *BUILD_SUFFIXES)):
            return f"{UNITY}{path.absolute()}"
    return env_id
