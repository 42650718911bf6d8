"""The signals that a config names."""

from collections.abc import Collection

from jaxrl.config.schema import Config
from jaxrl.policy.model import Model
from jaxrl.signals.cloning import Cloning
from jaxrl.signals.gail import Gail
from jaxrl.signals.intrinsic import RND, Curiosity
from jaxrl.signals.signal import Signal


def built_in_signals(model: Model, config: Config, with_demos: Collection[str]) -> dict[str, Signal]:
    """`config` is the group's own. `with_demos` names the signals whose demonstrations have lives of this group."""
    given = config.signals
    signals = {
        "rnd": given.rnd and RND(model, given.rnd),
        "curiosity": given.curiosity and Curiosity(model, given.curiosity),
        "gail": given.gail and "gail" in with_demos and Gail(model, given.gail),
        "cloning": "cloning" in with_demos and Cloning(model, config.ppo.sequence_length),
    }
    return {name: signal for name, signal in signals.items() if isinstance(signal, Signal)}
