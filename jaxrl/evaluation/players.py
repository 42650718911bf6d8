"""Whoever can play a group without learning: a run, an export, a function, or random play."""

import os
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxrl.config.references import NOT_SAVED, import_reference, relocate
from jaxrl.config.schema import Config
from jaxrl.config.validate import error_at
from jaxrl.errors import ConfigError
from jaxrl.exports.policy import is_export, open_policy
from jaxrl.policy.fixed import FrozenModel, ScriptedModel
from jaxrl.policy.model import Model, RandomModel, Weights, build_models
from jaxrl.slots.spec import GroupSpec, WorldSpec
from jaxrl.storage.checkpoints import Checkpoint
from jaxrl.storage.policies import match_groups, read_policies, read_safetensors, rebuild, stored_network, weights_from
from jaxrl.storage.state_dict import StateDict

RANDOM = "random"
PlayerArg = str | os.PathLike[str] | Callable[..., Any]
Trusted = Collection[str] | None  # the code that may be imported, or None for any
Cast = tuple[dict[str, Model], dict[str, Weights]]  # by group


class PolicySource:
    """Gives the models and weights that play some groups. This base class plays at random."""

    def cast(self, groups: Mapping[str, GroupSpec], trusted: Trusted) -> Cast:
        """For those of `groups` that it can play."""
        return {name: RandomModel(group) for name, group in groups.items()}, {}


@dataclass
class PolicyFunction(PolicySource):
    function: Callable[..., Any]

    def cast(self, groups: Mapping[str, GroupSpec], trusted: Trusted) -> Cast:
        return {name: ScriptedModel(group, self.function) for name, group in groups.items()}, {}


@dataclass
class ExportedPolicy(PolicySource):
    path: Path

    def cast(self, groups: Mapping[str, GroupSpec], trusted: Trusted) -> Cast:
        _refuse_other_code(read_safetensors(self.path)[0], trusted, [self.path.parent, Path.cwd()])
        model, weights = open_policy(self.path, None, best=False, trust_code=True)
        spaces = (model.group.observation_space, model.group.action_space)
        fitting = {name: one for name, one in groups.items() if (one.observation_space, one.action_space) == spaces}
        if not fitting:
            raise ConfigError(f"{self.path} has other spaces than the group {', '.join(groups)}: {spaces}")
        return {name: FrozenModel(group, model) for name, group in fitting.items()}, dict.fromkeys(fitting, weights)


@dataclass
class StoredRun(PolicySource):
    checkpoint: Checkpoint
    arrays: StateDict
    folders: list[Path]  # to which its files may have moved

    @classmethod
    def read(cls, run_dir: str | os.PathLike[str], best: bool = False) -> "StoredRun":
        checkpoint, arrays = read_policies(run_dir, best)
        return cls(checkpoint, arrays, [checkpoint.run_dir.absolute(), Path.cwd()])

    def cast(self, groups: Mapping[str, GroupSpec], trusted: Trusted) -> Cast:
        models, weights = dict[str, Model](), {}
        for name, source in match_groups(self.checkpoint, groups).items():
            description = self.checkpoint.meta["groups"][source]
            _refuse_other_code(description, trusted, self.folders)
            model = rebuild(source, description, self.folders)
            models[name] = FrozenModel(groups[name], model)
            weights[name] = weights_from(self.arrays, {source: model})[source]
        return models, weights


def read_policy_source(source: PlayerArg, best: bool = False) -> PolicySource:
    """Before the worlds are built, which may change the working directory."""
    if callable(source):
        return PolicyFunction(source)
    if source == RANDOM:
        return PolicySource()
    if str(source).startswith(NOT_SAVED):
        raise ConfigError("it was a Python function, which a run cannot save. Pass it again, from Python.")
    path, (where, _, name) = Path(source).expanduser(), str(source).rpartition(":")
    if where and name.isidentifier() and not path.exists():
        if not callable(function := import_reference(str(source))):
            raise ConfigError(f"{source} is a {type(function).__name__}, and no function.")
        return PolicyFunction(function)
    if path.suffix == ".py":
        raise ConfigError(f"{source} needs the function's name too, as in {source}:rule")
    return ExportedPolicy(path.absolute()) if is_export(path) else StoredRun.read(source, best)


def trusted_code(config: Config) -> list[str]:
    """What a run of `config` imports anyway."""
    return [config.env.id, *(name for network in config.networks for name in network.users_code)]


class Roles:
    """The models of a run's groups, among them those that `groups.NAME.plays` gives to others."""

    def __init__(self, config: Config) -> None:
        self._config, self._sources = config, dict[str, PolicySource]()
        for name, group in config.groups.items():
            try:
                self._sources |= {} if group.plays is None else {name: read_policy_source(group.plays)}
            except ConfigError as error:
                raise error_at(config, ("groups", name, "plays"), f"groups.{name}.plays: {error}") from None

    @cached_property
    def checksums(self) -> dict[str, int]:
        """Of the stored policies that play, by group. The same path may hold another policy next time."""
        checksums = {}
        for name, source in self._sources.items():
            if isinstance(source, StoredRun):
                checksums[name] = zlib.crc32(b"".join(source.arrays[key].tobytes() for key in sorted(source.arrays)))
            elif isinstance(source, ExportedPolicy):
                checksums[name] = zlib.crc32(source.path.read_bytes())
        return checksums

    def models(self, spec: WorldSpec, config: Config) -> dict[str, Model]:
        """`config` also has the keys that were chosen once the worlds were open."""
        return build_models(spec, config) | self.fixed(spec)

    def fixed(self, spec: WorldSpec) -> dict[str, Model]:
        models = {}
        for name in self._sources.keys() & spec.groups.keys():
            group = spec.groups[name]
            cast, weights = self._sources[name].cast({name: group}, trusted_code(self._config))
            model = cast[name]
            models[name] = FrozenModel(group, model.trained, weights[name]) if isinstance(model, FrozenModel) else model
        return models


def _refuse_other_code(description: Mapping[str, Any], trusted: Trusted, folders: list[Path]) -> None:
    """A file that is imported anyway is trusted whole. In a package, such as `os`, only the same name is."""
    if trusted is None:
        return
    files = {file for reference in trusted if (file := reference.rpartition(":")[0]).endswith(".py")}
    found = [relocate(reference, folders) for reference in stored_network(description).users_code]
    if others := [one for one in found if one not in trusted and one.rpartition(":")[0] not in files]:
        raise ConfigError(
            f"The other policy runs {', '.join(others)}. If you trust that code, pass trust_code=True or "
            "--trust-code, or for `plays` name it under that group's `network`."
        )
