"""`jaxrl.check`: a short random run that holds a config and its environment to the contract."""

from itertools import islice
from typing import Any

import jax

from jaxrl.config.load import Source
from jaxrl.config.runtime import find_device, use_compilation_cache
from jaxrl.envs.jax_worlds import JaxWorlds
from jaxrl.envs.registry import config_and_env, make_env
from jaxrl.rollout.play import play, random_player
from jaxrl.rollout.summary import Metrics, add_up, name_summary, summarize, to_python, with_stats
from jaxrl.slots.spec import WorldSpec
from jaxrl.training.display import figure, say
from jaxrl.training.limits import check_memory, estimate_bytes
from jaxrl.training.trainer import Trainer

_WORLDS, _ROLLOUTS, _LENGTH = 16, 16, 32


def check(config: Source = None, *, env: Any = None, **overrides: Any) -> dict[str, Any]:
    """Play the environment briefly with random allowed actions, print what was seen, and return it.

    The arguments are those of `train`. Nothing is written.

    Raises:
        ConfigError: The config is not usable.
        ContractError: The environment breaks the slot contract.
    """
    settings, env = config_and_env(config, env, overrides)
    device = find_device(settings.platform)
    use_compilation_cache()
    with jax.default_device(device):
        worlds = JaxWorlds(make_env(settings, env), settings)
        trainer = Trainer(worlds, settings)
        check_memory(trainer, device)
        players = {name: random_player(group) for name, group in worlds.spec.groups.items()}
        rollouts = play(worlds, players, settings.seed, min(settings.env.num_envs, _WORLDS), _LENGTH)
        total = add_up([to_python(jax.jit(summarize)(*played)) for played in islice(rollouts, _ROLLOUTS)])
    counts, means, stats = name_summary(total)
    seen = with_stats(counts | means, stats)
    say(f"{settings.env.id} keeps the contract over {seen['env_steps']:,} ticks of random play.")
    _describe(worlds.spec, seen)
    say(f"Training needs about {estimate_bytes(trainer) / 1e6:,.0f} MB, beside JAX's own.")
    return seen


def _describe(spec: WorldSpec, seen: Metrics) -> None:
    for name, group in spec.groups.items():
        say(f"Group '{name}': {group.capacity} slots")
        say(f"  observes {' '.join(str(group.observation_space).split())[:200]}")
        say(f"  acts in  {' '.join(str(group.action_space).split())[:200]}")
    width = max(map(len, seen))
    say("\n".join(f"{key:<{width}}  {figure(value):>10}" for key, value in seen.items()))
    if not seen["decisions"]:
        say("Warning: no agent ever acted. Check `alive` and `acting`.")
    elif not seen["reward_total"] and not seen["life_return"]:
        say("Warning: random play earned no reward, so there may be nothing to start learning from.")
    if not seen["episodes"]:
        say(f"Note: no episode ended in {_ROLLOUTS * _LENGTH} ticks. If none ever does, set env.max_episode_ticks.")
