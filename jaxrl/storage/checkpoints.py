"""Finding checkpoints, and verifying them before they are trusted. Each is self-contained:

checkpoints/000120/          named after its update
    meta.json                the format version, and all that is not an array
    config.yaml              the run's config when it was saved
    ITEM/                    an Orbax checkpoint for each item: policy, best and training
    checksums.json           the CRC-32 of every other file
"""

import json
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, field_validator

from jaxrl.config.values import Whole
from jaxrl.errors import ConfigError, first_line
from jaxrl.slots.spaces import space_from_json
from jaxrl.storage import migrate
from jaxrl.storage.files import CHECKPOINTS, CONFIG_FILE, METRICS_FILE
from jaxrl.storage.state_dict import StateDict

FORMAT_VERSION = 3
META, CHECKSUMS = "meta.json", "checksums.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    meta: dict[str, Any]

    @property
    def run_dir(self) -> Path:
        return run_of(self.path)

    def read(self, item: str) -> StateDict:
        try:
            return migrate.read_item(self.path, self.meta, item)
        except OSError as error:
            raise ConfigError(f"Cannot read {self.path / item}: {error.strerror}.") from None


def list_checkpoints(run_dir: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    found = (path for path in (run_dir / CHECKPOINTS).glob("*") if path.name.isdecimal())
    return sorted(found, key=lambda path: int(path.name))


def is_checkpoint(path: Path) -> bool:
    """A checkpoint is recognised by its files, under any name. One that has been pruned is recognised by its path."""
    if (path / CHECKPOINTS).is_dir():
        return False
    return (path / CHECKSUMS).is_file() or (path.name.isdecimal() and path.resolve().parent.name == CHECKPOINTS)


def run_of(path: Path) -> Path:
    """The folder of a checkpoint's run. One that has been copied out of its run is its own run folder."""
    run_dir = path.parent.parent
    is_in_run = (run_dir / METRICS_FILE).is_file() or not (path / CONFIG_FILE).is_file()
    return run_dir if path.parent.name == CHECKPOINTS and is_in_run else path


def open_latest(run_dir: Path) -> Checkpoint:
    """The newest intact checkpoint. Any newer, damaged one is named on standard error and left in place."""
    saved = list_checkpoints(run_dir)
    if not saved:
        problem = "holds no checkpoint" if run_dir.is_dir() else "is not a run folder"
        raise ConfigError(f"{run_dir} {problem}.")
    for path in reversed(saved):
        meta = read_meta(path)  # first: a later format may be laid out in another way, which is not damage
        if (damage := find_damage(path)) is None:
            return Checkpoint(path, meta)
        if not path.exists() and list_checkpoints(run_dir) != saved:  # a live run has just pruned it
            return open_latest(run_dir)
        print(f"The checkpoint {path} is damaged ({damage}). Trying the one before.", file=sys.stderr)
    raise ConfigError(f"Every checkpoint in {run_dir} is damaged.")


def open_checkpoint(path: Path) -> Checkpoint:
    """`path` is one checkpoint's folder, a run's, or a run's `checkpoints`."""
    if not is_checkpoint(path):
        return open_latest(without_checkpoints(path))
    if not path.is_dir():
        kept = ", ".join(saved.name for saved in list_checkpoints(path.resolve().parents[1])) or "none"
        raise ConfigError(f"There is no checkpoint {path}. The run keeps: {kept}.")
    meta = read_meta(path)
    if damage := find_damage(path):
        raise ConfigError(f"The checkpoint {path} is damaged ({damage}).")
    return Checkpoint(path.resolve(), meta)


def without_checkpoints(path: Path) -> Path:
    """`RUN/checkpoints` means `RUN`."""
    is_inside_run = path.name == CHECKPOINTS and not list_checkpoints(path) and list_checkpoints(path.parent)
    return path.parent if is_inside_run else path


def find_damage(path: Path, only: str | None = None) -> str | None:
    """Describe the first file that fails its checksum, if any does. `only` limits the check to one file."""
    expected = _read_json(path / CHECKSUMS)
    if META not in expected:
        return f"{CHECKSUMS} is missing or unreadable"
    try:
        present = {file.relative_to(path).as_posix(): file for file in path.rglob(only or "*") if file.is_file()}
        for name in [only] if only else expected:
            if name not in present or zlib.crc32(present[name].read_bytes()) != expected.get(name):
                return f"{name} is missing or has changed"
    except OSError as error:
        return str(error)
    return None


def read_meta(path: Path) -> dict[str, JsonValue]:
    meta = _read_json(path / META)
    check_version(path, meta.get("format_version"), FORMAT_VERSION)
    return migrate.meta(meta)


def check_version(path: Path, version: object, newest: int) -> None:
    if isinstance(version, int) and version > newest:
        raise ConfigError(f"{path} has format version {version}, and this jaxrl reads up to {newest}. Upgrade jaxrl.")


def _read_json(path: Path) -> dict[str, JsonValue]:
    """Empty if the file is missing or damaged."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _Group(_Part):
    observation_space: dict[str, JsonValue]
    action_space: dict[str, JsonValue]
    world_state_size: int = Field(ge=0, lt=2**31)
    teammate_widths: dict[str, Whole]
    network: dict[str, JsonValue]

    @field_validator("observation_space", "action_space")
    @classmethod
    def _is_a_space(cls, data: dict[str, JsonValue]) -> dict[str, JsonValue]:
        try:
            space_from_json(data)
        except Exception as error:  # Gymnasium and NumPy raise many types of error
            raise ValueError(f"it is not a valid space ({first_line(error)})") from None
        return data


class _Progress(_Part):
    update: int = Field(ge=0)
    wall_seconds: float
    totals: dict[str, float]
    learning_rates: dict[str, float]
    skipped_in_a_row: int


class _Best(_Part):
    metric: str
    update: int | None
    score: float | None
    average: float
    scores_seen: int = Field(ge=0)
    total_count: float = Field(ge=0)
    costs: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]] = Field(default_factory=dict)


class _Meta(BaseModel, strict=True):
    format_version: int
    groups: dict[str, _Group] = Field(min_length=1)
    env: str
    progress: _Progress
    best: _Best
    curriculum: dict[str, dict[str, JsonValue]]
    league: dict[str, JsonValue] | None
    signals: dict[str, list[str]] = {}
    built_in_signals: list[str] = []
    hooks: list[str] = []
    opponents: dict[str, int] = {}
    exploration_steps: int | None = None
    metrics: dict[str, float | None] | None = None


def validate_meta(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` if its metadata is valid. A checksum shows only that the file is unchanged."""
    try:
        _Meta.model_validate(checkpoint.meta)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise ConfigError(f"{checkpoint.path / META} cannot be used. {key:.100}: {problem['msg']}.") from None
    return checkpoint
