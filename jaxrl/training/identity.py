"""All that the step of JAX worlds depends on, found without tracing it."""

import re

import jax

from jaxrl.config.load import to_data
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.runtime import cluster
from jaxrl.runtime.backend import backend
from jaxrl.slots.spaces import space_to_json
from jaxrl.training.setup import Setup

_NOT_COMPILED = ("seed", "total_steps", "eval", "checkpoint", "wandb")
_CALLS_OUT = re.compile(r"custom_call @(?!Sharding|cu_threefry)")  # to Python or a library, which an export may refuse


def identity(setup: Setup) -> str | None:
    """None if it cannot be told: the user's modules, signals and players may read anything.

    The world is known by its own program, constants and all, so an edit to whatever it reads is seen.
    """
    worlds, layout = setup.collector.worlds, setup.collector.layout
    if (
        setup.signals
        or any(model.config.users_code for model in setup.learning.values())
        or cluster.process_count() > 1
    ):
        return None
    if any(group.plays is not None for group in setup.config.groups.values()):
        return None
    assert isinstance(worlds, JaxWorlds)
    program = worlds.program()
    if _CALLS_OUT.search(program):
        return None
    spaces = {
        name: (space_to_json(group.observation_space), space_to_json(group.action_space))
        for name, group in setup.spec.groups.items()
    }
    keys = {key: value for key, value in to_data(setup.config).items() if key not in _NOT_COMPILED}
    return repr((program, spaces, keys, layout.worlds, layout.each, backend(), jax.devices()))
