"""Minari's data sets, which Minari itself reads."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from jaxrl.demos.recording import MASK, REWARD, Arrays, Life
from jaxrl.envs.host.layout import without_mask_and_text
from jaxrl.errors import ConfigError, first_line, import_extra
from jaxrl.slots.single import MASK_KEY
from jaxrl.slots.spaces import split

MINARI = "minari:"
_METADATA = "metadata.json"


def minari_folder(path: Path) -> Path | None:
    return next((folder for folder in (path / "data", path) if (folder / _METADATA).is_file()), None)


def read_minari(source: str | Path) -> Arrays:
    """`source` is a data set's folder, or `minari:ID` for one that has been downloaded."""
    minari, columns, lives, start = import_extra("minari", '"minari[hdf5]"'), defaultdict(list), [], 0
    try:
        data = (
            minari.MinariDataset(source)
            if isinstance(source, Path)
            else minari.load_dataset(source.removeprefix(MINARI))
        )
        declared = without_mask_and_text(data.observation_space), data.action_space
        for episode in filter(len, data.iterate_episodes()):
            parts = split(declared[0], episode.observations, "obs") | split(declared[1], episode.actions, "action")
            holders = (own for own in (episode.observations, episode.infos) if isinstance(own, dict))
            masks = [(MASK, own[MASK_KEY]) for own in holders if len(own.get(MASK_KEY, ())) > len(episode)]
            for name, values in (parts | dict(masks) | {REWARD: episode.rewards}).items():
                columns[name].append(np.asarray(values)[: len(episode)])  # no decision follows the last observation
            lives.append(Life("", np.arange(start, start := start + len(episode))))
    except (OSError, ValueError, ImportError, KeyError, AssertionError) as error:
        raise ConfigError(f"Minari cannot read {source}: {first_line(error)}") from None
    parts = {name: np.concatenate(values) for name, values in columns.items()}
    return Arrays(str(source), declared, parts, lives, data.env_spec and f"gymnasium:{data.env_spec.id}")
