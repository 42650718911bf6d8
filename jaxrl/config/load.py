"""From a file, a name or a dict, plus overrides, to a validated `Config`."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrl.config import yaml_text
from jaxrl.config.lessons import Lesson
from jaxrl.config.mlagents.translate import notes, read_mlagents, translate, translate_origins
from jaxrl.config.references import NOT_SAVED, checksum, find, pin
from jaxrl.config.schema import Config
from jaxrl.config.unity import pin_build
from jaxrl.config.validate import REMOVED, validate
from jaxrl.config.values import Section, flatten, merged
from jaxrl.config.yaml_text import KeyPath
from jaxrl.errors import ConfigError, suggest, warn

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config | None

_SAMPLERS = ("env", "params")  # an override replaces an entry of this section whole
_CHECKSUM = "# The checksum of the world's file: "  # a comment in a run's config
# A config that has all these sections is taken to be one that a run has stored.
_STORED_SECTIONS = {"env", "network", "ppo", "groups", "self_play", "checkpoint", "unity"}
_SHORT_FORMS = {"env": "env.id", "self_play": "self_play.enabled"}
# The wheel carries the repository's configs/ folder as shipped/.
_IN_WHEEL = Path(__file__).with_name("shipped")
SHIPPED = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "configs"


def load_config(source: ConfigSource = None, overrides: Mapping[str, object] | None = None) -> Config:
    """`overrides` may be nested or have dotted keys. Sections are merged key by key.

    A `Config` has been through this already, and takes no more overrides.
    """
    if isinstance(source, Config):
        assert not overrides
        return source
    origins: dict[KeyPath, str] = {}
    folders = [Path.cwd()]
    data: Any = source
    repeats: list[str] = []
    text = ""
    if isinstance(source, str | os.PathLike):
        path = _find(source)
        text = yaml_text.read_text(path)
        data, lines = yaml_text.parse(text, str(path), repeats)
        origins = {key: f"{path}, line {line}" for key, line in lines.items()}
        folders.insert(0, path.parent)
    if not isinstance(data, Mapping | None):
        raise ConfigError(f"A config is made of `key: value` lines, but {source} holds a {type(data).__name__}.")
    changes = _nest(overrides or {})
    if mlagents := read_mlagents(data or {}, origins, source, flatten(changes).get("unity.sac_as_ppo") is True):
        data, origins, folders = translate(mlagents), translate_origins(origins), folders[::-1]
        if changes.get("init_from") and not (mlagents.behaviors or mlagents.default_settings):
            del data["network"]  # so that the earlier run's network is used
    for repeat in repeats:
        if not mlagents:
            raise ConfigError(repeat)
        warn(f"{repeat} As in ML-Agents, the last one counts.")
    base = _absolute_paths(_nest(data or {}), folders)
    if is_stored := base.keys() >= _STORED_SECTIONS:
        base = _with_moved_world(base, text, folders)
        _drop_removed_keys(base)
    changes = _with_implied_keys(_absolute_paths(changes, folders[::-1]))
    for key in flatten(changes):
        origins.pop(tuple(key.split(".")), None)
    config = validate(merged(base, changes, _SAMPLERS), origins)
    in_file = {".".join(key): line for key, line in origins.items()}
    in_file |= {key: in_file[short] for short, key in _SHORT_FORMS.items() if short in in_file and key not in in_file}
    given_in = "Translated from ML-Agents" if mlagents else "The config"
    config._origins = {key: in_file.get(key, given_in) for key in flatten(base)}
    config._origins |= dict.fromkeys(flatten(changes), "An override")
    config._mlagents, config._overrides, config._is_stored = mlagents, changes, is_stored
    return config


def _drop_removed_keys(stored: dict[str, Any]) -> None:
    groups = stored.get("groups")
    for owner in [stored, *(groups.values() if isinstance(groups, dict) else ())]:
        ppo = owner.get("ppo") if isinstance(owner, dict) else None
        if isinstance(ppo, dict) and ppo.keys() & REMOVED:
            warn("This run's config has keys of ppo that have been removed, and they are ignored. See CHANGELOG.md.")
            owner["ppo"] = {key: value for key, value in ppo.items() if key not in REMOVED}


def _with_implied_keys(overrides: dict[str, object]) -> dict[str, object]:
    """Add what the overrides imply, so that a file's other keys cannot defeat them."""
    keys, implied = flatten(overrides), dict[str, object]()
    if isinstance(overrides.get("self_play"), Mapping):  # as in a file, any of its keys turns it on
        implied["self_play.enabled"] = True
    if isinstance(overrides.get("signals"), Mapping) and overrides["signals"]:  # and any of these turns `auto` off
        implied["signals.auto"] = False
    if "ppo.rollout_length" in keys:  # or the scene's rule would replace it
        implied["unity.buffer_size"] = None
    if any(key.endswith(("ppo.minibatch_size", "ppo.sequence_length", "unity.buffer_size")) for key in keys):
        implied["unity.padded_to"] = None  # or the scene's rule would shrink them
    return merged(_nest(implied), overrides)


def for_behaviours(config: Config, present: Collection[str]) -> Config:
    """As in ML-Agents, a trainer config's sections for behaviours that the scene lacks decide nothing."""
    if not config.mlagents:
        return config
    translated = validate(merged(translate(config.mlagents, present), config._overrides, _SAMPLERS), {})
    keys = {f"unity.{key}": getattr(translated.unity, key) for key in ("buffer_size", "padded_to", "model_every")}
    keys |= {"checkpoint.keep": translated.checkpoint.keep, "env.params": translated.env.params}
    keys |= {"total_steps": translated.total_steps, "self_play": translated.self_play}
    if config.is_set("self_play.both_sides"):  # by the run that is resumed
        keys["self_play.both_sides"] = config.self_play.both_sides
    return config.with_keys(keys)


def translation_notes(config: Config) -> list[str]:
    """Where a config that came from ML-Agents is not followed exactly."""
    return [f"Note: {line}" for line in notes(config.mlagents)] if config.mlagents else []


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """`["ppo.epochs=4"]` as `{"ppo.epochs": 4}`. Each value is read as YAML."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"'{argument}' is not an override. Write key=value, such as ppo.epochs=4.")
        key = key.strip()
        is_text = key in ("env.id", "env.python", "init_from", "unity.package_version") or key.endswith(".demos")
        overrides[key] = text if is_text and text != "null" else yaml_text.parse(text, f"The value of {key}")[0]
    return overrides


def parse_values(key: str, listed: str) -> list[object]:
    """`A,B` of `--grid KEY=A,B`, which may stand in brackets."""
    values = yaml_text.parse(f"[{listed}]", f"The values of {key}")[0]
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def to_yaml(config: Config) -> str:
    """For a run's own file. The checksum identifies the world's file if the project moves."""
    file = _world_file(config.env.id)
    heading = f"{_CHECKSUM}{digest}\n" if file and (digest := checksum(file)) else ""
    return heading + yaml_text.dump(to_data(config))


def to_data(value: Any) -> Any:
    """A config, or a part of one, as plain values that YAML can hold. Any other object leaves only a marker."""
    if isinstance(value, Lesson):
        value = value.model_dump(exclude_none=True)
    if isinstance(value, Section | Mapping):
        return {to_data(key): to_data(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if type(value) in (str, int, float, bool, type(None)) else f"{NOT_SAVED}{value!r:.200}"


def _find(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.yaml"))}
    name = path.name.removesuffix(".yaml")
    if name in shipped and path.parent in (Path(), Path("configs")):
        return shipped[name]
    if ":" in str(source):
        raise ConfigError(f"There is no config '{source}'. To name an environment, write env.id={source}")
    beside = [str(file) for file in path.parent.glob("*.y*ml")]
    raise ConfigError(f"There is no config '{source}'. {suggest(source, [*shipped, *beside])}")


def _nest(data: Mapping[Any, Any]) -> dict[str, Any]:
    """Expand dotted keys at the top level, and the short forms `env: NAME` and `self_play: true`."""
    nested: dict[str, Any] = {}
    for key, value in data.items():
        is_short = key in _SHORT_FORMS and isinstance(value, str | bool)
        for part in reversed((_SHORT_FORMS[key] if is_short else str(key)).split(".")):
            value = {part: value}
        nested = merged(nested, value, _SAMPLERS)
    return nested


def _world_file(env_id: str) -> Path | None:
    file = Path(env_id.rpartition(":")[0])
    return file if file.suffix == ".py" and file.is_absolute() else None


def _with_moved_world(data: dict[str, Any], text: str, folders: list[Path]) -> dict[str, Any]:
    """A run holds its world's absolute path, which is wrong once the project has moved. `text` is the run's config."""
    env_id = str(flatten(data).get("env.id"))
    if (old := _world_file(env_id)) is None or find(old, [Path()], Path.is_file):
        return data
    stored = re.search(rf"^{_CHECKSUM}(\w+)", text, re.MULTILINE)

    def is_same(new: Path) -> bool:
        if stored:
            return checksum(new) == stored[1]
        # Without a checksum, the whole folder must have moved: it has kept its name, or has brought the run along.
        project = new.resolve().parent
        is_gone = not find(old.parent, [Path()], Path.is_dir) and not old.is_relative_to(project)
        has_run = bool(text) and folders[0].resolve().is_relative_to(project)
        return new.is_file() and is_gone and (has_run or project.name == old.parent.name)

    if (new := find(old.name, folders, is_same)) is None:
        return data
    warn(f"{old} has moved to {new}.")
    return merged(data, {"env": {"id": f"{new}:{env_id.rpartition(':')[2]}"}}, _SAMPLERS)


def _absolute_paths(value: Any, folders: list[Path], path: KeyPath = ()) -> Any:
    """Make the files that `env`, `network`, `plays`, `demos` and `init_from` name absolute."""
    is_player = len(path) == 3 and path[::2] == ("groups", "plays") and value != "random"
    is_demos = path[-3::2] == ("signals", "demos")
    if (is_player or is_demos or path == ("init_from",)) and isinstance(value, str | os.PathLike):
        found = find(value, folders, Path.exists)
        return str(found) if found else pin(os.fspath(value), folders)
    if path == ("env", "python") and isinstance(value, str | os.PathLike):
        # Links are not followed, since an environment's interpreter is a link to one that lacks its packages.
        places = (os.path.abspath(folder / os.path.expanduser(value)) for folder in folders)  # noqa: PTH100, PTH111
        return next(filter(os.path.exists, places), value)
    if path == ("env", "wrappers"):
        if isinstance(value, list | tuple):
            return [_absolute_paths(entry, folders, path) for entry in value]
        if isinstance(value, Mapping):
            return {pin(name, folders): kwargs for name, kwargs in value.items()}
        return pin(value, folders)
    if isinstance(value, Mapping) and path not in (("env", "kwargs"), ("eval", "kwargs")):
        return {key: _absolute_paths(item, folders, (*path, key)) for key, item in value.items()}
    if path == ("env", "id"):
        return pin(pin_build(value, folders), folders)
    return pin(value, folders) if "encoders" in path or path[-1:] == ("memory",) else value
