"""A run's `config.yaml`. The user may edit it, so it takes precedence over the copy in each checkpoint."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.config import yaml_text
from jaxrl.config.load import ConfigSource, load_config, to_yaml
from jaxrl.config.schema import Config
from jaxrl.errors import ConfigError, warn
from jaxrl.storage import migrate
from jaxrl.storage.checkpoints import find_damage, is_checkpoint, list_checkpoints, run_of
from jaxrl.storage.files import CONFIG_FILE, unused_path, write_atomically

_LAST_SECTION = "unity"  # of the file, in every release


def write_config(run_dir: Path, config: Config) -> None:
    """A `config.yaml` that differs is the user's, or records earlier settings, so it is kept under a number."""
    path, text = run_dir / CONFIG_FILE, to_yaml(config).encode()
    if path.exists() and path.read_bytes() != text:
        write_atomically(unused_path(path, ".{}.yaml"), path.read_bytes())
    write_atomically(path, text)


def repair_config(run_dir: Path) -> None:
    """Restore a `config.yaml` that is missing or cut short from a checkpoint's copy."""
    with suppress(ConfigError):  # one that is invalid is the user's to fix
        if (source := config_source(run_dir)) != run_dir / CONFIG_FILE:
            write_config(run_dir, migrated(load_config(source)))


def stored_config(folder: Path) -> Config:
    return migrated(load_config(config_source(folder)))


def migrated(config: Config) -> Config:
    """For a config that was read from a run's own file, which lists every key of its time."""
    earlier: Any = migrate.config({})
    return config.with_defaults({f"{name}.{key}": value for name in earlier for key, value in earlier[name].items()})


def config_source(folder: Path) -> ConfigSource:
    """Of a run, or of a checkpoint's run. If the file is missing or cut short, a checkpoint's copy fills in."""
    run_dir, checkpoints = (run_of(folder), [folder]) if is_checkpoint(folder) else (folder, list_checkpoints(folder))
    path = run_dir / CONFIG_FILE
    text = yaml_text.read_text(path).strip("\0 \r\n") if path.is_file() else ""
    copy = next((one / CONFIG_FILE for one in reversed(checkpoints) if not find_damage(one, CONFIG_FILE)), None)
    problem = "is cut short" if text else "is empty" if path.is_file() else "is missing"
    if copy is None:
        if _LAST_SECTION not in _sections(text, path):
            raise ConfigError(f"{path} {problem}. Restore it, or resume the run with a config that you give.")
        return path
    whole = yaml_text.read_text(copy).strip()
    if text != whole and whole.startswith(text):
        warn(f"{path} {problem}, so {copy} stands in for it.")
        return copy
    saved = _sections(whole, copy)
    given = _sections(_without_torn_end(text, whole, list(saved)), path)
    if lacking := [name for name in saved if name not in given]:
        warn(f"{path} lacks {', '.join(lacking)}, so {copy} supplies the rest.")
        return saved | given
    return path


def _without_torn_end(text: str, whole: str, sections: list[str]) -> str:
    """A file that follows `sections` up to a point, and stops, may have lost a part of the last one that it has."""
    heads = list(re.finditer(r"^\w+", text, re.MULTILINE))
    follows = all(name.startswith(head[0]) for name, head in zip(sections, heads, strict=False))
    last = text[heads[-1].start() :] if heads else ""
    is_cut_in_last = re.search(r"\n *\w+\Z", text) or (last in whole and not whole.endswith(last))
    is_torn = len(heads) < len(sections) or is_cut_in_last
    return text[: heads[-1].start()] if follows and is_torn and len(heads) > sections.index("env") else text


def _sections(text: str, path: Path) -> dict[str, Any]:
    data = yaml_text.parse(text, str(path))[0]
    return data if isinstance(data, dict) else {}
