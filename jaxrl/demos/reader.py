"""Reading demonstrations: from a path or a Minari id to each group's decisions."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from pathlib import Path

import jax
import numpy as np

from jaxrl.config.schema import Config, ImitationConfig
from jaxrl.config.unity import UnityConfig
from jaxrl.demos.recording import GROUP, MASK, REWARD, Arrays, Demonstrations, Life, Recording
from jaxrl.demos.table import Table
from jaxrl.envs.host.layout import without_mask_and_text
from jaxrl.errors import ConfigError, first_line, import_extra, suggest, warn
from jaxrl.slots.plain import MASK_KEY
from jaxrl.slots.spaces import split
from jaxrl.slots.spec import GroupSpec, WorldSpec

_SUFFIXES = (".csv", ".tsv", ".xlsx", ".demo")  # of the files that are taken from a folder
_MINARI = "minari:"


def read_recordings(source: str, unity: UnityConfig) -> list[Recording]:
    path = Path(source).expanduser()
    try:
        minari_folder = next((one for one in (path / "data", path) if (one / "metadata.json").is_file()), None)
        if minari_folder or source.startswith(_MINARI):
            recordings: list[Recording] = [_read_minari(source, minari_folder)]
        else:
            recordings = [_read_file(file, unity) for file in _files(path)]
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not any(recording.lives for recording in recordings):
        raise ConfigError(f"{source} holds no decisions.")
    return recordings


def group_labels(recordings: Sequence[Recording]) -> list[str]:
    return list(dict.fromkeys(life.group for recording in recordings for life in recording.lives))


def demonstrations_for(
    group: GroupSpec, recordings: Sequence[Recording], groups: Collection[str]
) -> Demonstrations | None:
    """Lives go to the group that they name. If all name the same group, which is not in `groups`, they go to any."""
    labels = [label for label in group_labels(recordings) if label]
    is_named = any(label in groups for label in labels)
    is_typo = len(labels) == 1 < len(groups) and len(get_close_matches(labels[0].lower(), map(str.lower, groups))) == 1
    if len(labels) > 1 or is_typo:
        _check_groups(recordings, groups)

    def lives_of(recording: Recording) -> list[Life]:
        return [life for life in recording.lives if not is_named or life.group in (group.name, "")]

    parts = [recording.fit(group, lives) for recording in recordings if (lives := lives_of(recording))]
    return jax.tree.map(_concatenate_padded, *parts) if parts else None


def _check_groups(recordings: Sequence[Recording], groups: Collection[str]) -> None:
    for recording in recordings:
        for life in recording.lives:
            if life.group and life.group not in groups:
                raise ConfigError(
                    f"{recording.location(life.rows.min(), GROUP, None)}: the world has no group '{life.group}'. "
                    f"{suggest(life.group, groups)} A group that appears later must be named in the config's `groups`."
                )


def _concatenate_padded(*arrays: np.ndarray) -> np.ndarray:
    """Lists of entities may be longer in one file than in another."""
    if len(arrays) == 1:
        return arrays[0]
    largest = np.max([array.shape for array in arrays], axis=0)
    joined, start = np.zeros((sum(map(len, arrays)), *largest[1:]), arrays[0].dtype), 0
    for part in arrays:
        joined[slice(start, start := start + len(part)), *map(slice, part.shape[1:])] = part
    return joined


def _files(path: Path) -> list[Path]:
    if not path.exists():
        siblings = [str(file) for file in path.parent.glob("*") if file.suffix.lower() in _SUFFIXES]
        hint = suggest(path, siblings) if siblings else ""
        raise ConfigError(f"There are no demonstrations at {path}. {hint}".strip())
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise ConfigError(f"{path} is neither a file nor a folder. A pipe will not do, since a table is read twice.")
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES and file.name[0] not in ".~")
    if not files:
        raise ConfigError(f"{path} is not a Minari data set, and has no file that ends in {' or '.join(_SUFFIXES)}.")
    return files


def _read_minari(source: str, folder: Path | None) -> Arrays:
    """Without a folder, `source` is `minari:ID`, for a data set that has been downloaded."""
    minari, columns, lives, start = import_extra("minari", '"minari[hdf5]"'), defaultdict(list), [], 0
    try:
        data = minari.MinariDataset(folder) if folder else minari.load_dataset(source.removeprefix(_MINARI))
        declared = without_mask_and_text(data.observation_space), data.action_space
        for episode in filter(len, data.iterate_episodes()):
            parts = split(declared[0], episode.observations, "obs") | split(declared[1], episode.actions, "action")
            holders = (part for part in (episode.observations, episode.infos) if isinstance(part, dict))
            masks = [(MASK, part[MASK_KEY]) for part in holders if len(part.get(MASK_KEY, ())) > len(episode)]
            for name, values in (parts | dict(masks) | {REWARD: episode.rewards}).items():
                columns[name].append(np.asarray(values)[: len(episode)])  # no decision follows the last observation
            lives.append(Life("", np.arange(start, start := start + len(episode))))
    except (OSError, ValueError, ImportError, KeyError, AssertionError) as error:
        raise ConfigError(f"Minari cannot read {source}: {first_line(error)}") from None
    parts = {name: np.concatenate(values) for name, values in columns.items()}
    return Arrays(source, declared, parts, lives, data.env_spec)


def _read_file(path: Path, unity: UnityConfig) -> Recording:
    if path.suffix.lower() == ".demo":
        return import_extra("jaxrl.demos.unity", "protobuf").read_demo(path, unity)
    return Table(path)


class DemoCache:
    """Reads a group's demonstrations when the group appears, so a group that never appears needs no file."""

    def __init__(self) -> None:
        self._read: dict[tuple[str, str], Demonstrations | None] = {}  # by source and group

    def of_group(self, name: str, spec: WorldSpec, config: Config) -> dict[str, Demonstrations]:
        """By signal. `config` is the group's."""
        found = {}
        for signal, settings in config.signals:
            if isinstance(settings, ImitationConfig):
                if (key := (settings.demos, name)) not in self._read:
                    self._read[key] = _load(signal, settings.demos, name, spec, config)
                found[signal] = self._read[key]
        return {signal: demos for signal, demos in found.items() if demos is not None}


def _load(signal: str, source: str, name: str, spec: WorldSpec, config: Config) -> Demonstrations | None:
    try:
        recordings = read_recordings(source, config.unity)
        demos = demonstrations_for(spec.groups[name], recordings, {**spec.groups, **config.groups})
        if demos is None and not config.signals.world_reward:
            raise ConfigError(f"{source} has no life of '{name}', which does not learn from the world's reward either.")
    except ConfigError as error:
        whose = f" for '{name}'" if len(spec.groups) > 1 else ""
        raise ConfigError(f"signals.{signal}.demos{whose}: {error}") from None
    if demos is None:
        warn(f"{source} has no life of '{name}', which learns without it.")
    return demos
