"""What all kinds of vectorised environment have in common."""

from collections.abc import Sequence

from jaxrl.config.schema import Config
from jaxrl.envs.host.infos import LastInfo
from jaxrl.slots.spec import WorldSpec


class Worlds:
    spec: WorldSpec
    count: int
    kind: str  # of environment, for `check`
    stat_names: Sequence[str] = ()
    has_infos = False  # its statistics are by life, and a name is not known until a life ends with it
    has_cases = False  # each episode can be seeded by itself, so that there is a fixed test set
    package = ""  # that the environment comes from
    is_fixed = True  # in number, so that they can be spread over devices

    def settled(self, config: Config) -> Config:
        """With the keys filled in that only the running worlds can tell."""
        return config

    def rewind(self, ticks: int) -> None:
        """Before a policy's first rollout ever: begin with up to that many ticks of random play that are past."""

    def last_infos(self) -> list[LastInfo]:
        """Of the lives and episodes that ended in the latest rollout."""
        return []

    def take_stats(self) -> dict[str, float]:
        """Named numbers that the worlds have reported since the last call, apart from their episodes' own."""
        return {}
