"""The demonstrations that a run's signals name, read once for each group."""

from dataclasses import dataclass, field

from jaxrl.config.schema import Config
from jaxrl.config.signals import ImitationConfig
from jaxrl.demos.demonstrations import Demonstrations
from jaxrl.demos.reader import demonstrations_for, read_recordings
from jaxrl.errors import ConfigError, warn
from jaxrl.slots.spec import WorldSpec


@dataclass
class Library:
    """A group's are read when it appears, so a file for one that never does need not exist."""

    _read: dict[tuple[str, str], Demonstrations | None] = field(default_factory=dict)  # by source and group

    def of_group(self, name: str, spec: WorldSpec, config: Config) -> dict[str, Demonstrations]:
        """By signal. `config` is the group's own."""
        found = {}
        for signal, settings in config.signals:
            if isinstance(settings, ImitationConfig):
                if (key := (settings.demos, name)) not in self._read:
                    self._read[key] = _load(signal, settings.demos, name, spec, config)
                found[signal] = self._read[key]
        return {signal: demos for signal, demos in found.items() if demos is not None}


def _load(signal: str, source: str, name: str, spec: WorldSpec, config: Config) -> Demonstrations | None:
    try:
        demos = demonstrations_for(spec.groups[name], read_recordings(source, config.unity), spec.groups)
    except ConfigError as error:
        whose = f" for '{name}'" if len(spec.groups) > 1 else ""
        raise ConfigError(f"signals.{signal}.demos{whose}: {error}") from None
    if demos is None:
        warn(f"{source} has no life of '{name}', which learns without it.", set())
    return demos
