"""`jaxrl.check`: a short random run that holds a config and its environment to the contract."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from jaxrl.config.load import ConfigSource, load_config, translation_notes
from jaxrl.config.origins import to_annotated_yaml
from jaxrl.config.schema import Config
from jaxrl.config.unity import EDITOR
from jaxrl.envs.infos import SUM
from jaxrl.envs.registry import config_and_env
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import printable, warning_scope
from jaxrl.evaluation.scoring import Evaluator
from jaxrl.launch.memory import RUNTIME_BYTES, check_memory, estimate_bytes
from jaxrl.launch.request import complete
from jaxrl.launch.resolve import resolve, say_choices
from jaxrl.metrics.display import format_number, say
from jaxrl.policy.inputs import ATTENTION, CNN, Input, plan_inputs
from jaxrl.policy.pointers import plan_pointers
from jaxrl.rollout.episode_stats import EpisodeStats
from jaxrl.rollout.play import play
from jaxrl.rollout.players import random_players
from jaxrl.rollout.summary import (
    ENDINGS,
    Metrics,
    add_up,
    mean_infos,
    mean_stats,
    name_summary,
    named_groups,
    summarize,
    to_python,
    with_stats,
)
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.runtime.devices import find_device, use_compilation_cache
from jaxrl.slots.events import Obs
from jaxrl.slots.spaces import choices_of, shape_of, size_of
from jaxrl.slots.spec import GroupSpec, WorldSpec
from jaxrl.training.hooks.limits import never_seen
from jaxrl.training.setup import Setup

_WORLDS, _ROLLOUTS, _LENGTH = 16, 16, 32
_ENOUGH_SECONDS = 15  # after the first rollout; a slow environment is checked for fewer ticks
_MOST_ROWS = 20
_BY_ENDING = tuple(filter(None, ENDINGS))
_IGNORES_SEED = (
    "Warning: the same seed and the same actions gave two different episodes, so runs cannot be repeated and there is "
    "no fixed test set. Draw all random numbers from the seed of `reset`, and keep nothing between episodes."
)


@warning_scope()
def check(config: ConfigSource = None, *, env: object = None, **overrides: Any) -> dict[str, Any]:
    """Test a config and its environment by playing briefly with random actions, and print a report.

    It returns a dict of statistics, such as `births` and `deaths`, and writes no files. The arguments are `train`'s.

    Raises:
        ConfigError: The config is not usable.
        ContractError: The environment returned something that the trainer cannot accept.
    """
    with _resolved(config, env, overrides) as (settings, worlds):
        for note in translation_notes(settings):
            say(note)
        say_choices(settings)
        setup = Setup.of(worlds, settings)
        check_memory(setup)
        needed = estimate_bytes(setup, worlds.count)
        worlds.configure(settings.for_playing(_WORLDS))
        played, forbidden, binary, is_zero_sum = _play_at_random(worlds, settings.seed)
        seen = with_stats(played, worlds.take_stats())
        is_fixed = Evaluator(worlds).has_fixed_cases(random_players, settings.seed, _WORLDS)
    say(f"Checked {settings.env.id}. It is {worlds.kind}.")
    _describe(worlds.spec, settings, forbidden, binary)
    _say_statistics(seen, worlds.spec)
    say(f"Training needs about {max(needed / 1e6, 1):,.0f} MB, beside about {RUNTIME_BYTES / 1e6:.0f} of JAX's own.")
    if not seen["decisions"]:
        say("Warning: no agent ever acted. Check `alive` and `acting`.")
    if not seen["episodes"]:
        ticks = seen["env_steps"] // worlds.count
        say(f"Note: no episode ended in {ticks} ticks. If `done` never comes, set env.max_episode_ticks.")
    for name in settings.limits if worlds.has_infos and seen["deaths"] + seen["truncations"] else ():
        if seen.get(name + SUM) is None:
            say("Warning: " + never_seen(name, worlds.stat_names))
    if worlds.has_cases and not is_fixed:
        say(_IGNORES_SEED)
    if is_zero_sum and not settings.self_play.enabled:
        teams = "" if worlds.spec.num_teams > 1 else "give the sides in env.teams (in a JAX world, `team`), and "
        say(f"Note: what one agent wins, another loses. To train against past policies, {teams}set self_play=true.")
    elif not is_zero_sum and seen["decisions"] and not seen["reward_total"] and not seen["life_return"]:
        say("Note: random play found no reward. If the world gives none, there is nothing to learn from.")
    say(f"{settings.env.id} keeps the contract over {seen['env_steps']:,} ticks of random play.")
    return with_stats({"fixed_cases": is_fixed}, seen)


@warning_scope()
def resolved_yaml(source: ConfigSource, overrides: Mapping[str, object]) -> str:
    """The config that `train` would store, with the origin of each key that is not a default."""
    config = load_config(source, overrides)
    notes = translation_notes(config)
    if config.env.id.lower() == EDITOR:  # printing must not wait for someone to press Play
        config = complete(config)
        notes.append("Note: the Editor was not asked, so the keys that follow the scene are not chosen yet.")
    else:
        with _resolved(config, None, {}) as (config, _):
            pass
    return "".join(f"# {note}\n" for note in notes) + to_annotated_yaml(config)


@contextmanager
def _resolved(source: ConfigSource, env: object, overrides: Mapping[str, object]) -> Iterator[tuple[Config, Worlds]]:
    config, env = config_and_env(source, env, overrides)
    use_compilation_cache()
    with jax.default_device(find_device(config.platform)), resolve(complete(config), env) as resolved:
        yield resolved


def _play_at_random(worlds: Worlds, seed: int) -> tuple[Metrics, dict[str, float], dict[str, list[str]], bool]:
    """The metrics, the share of each group's actions that masks forbade, the parts of its observation that look like
    masks, and whether the game seems zero-sum.
    """
    summaries, deadline, masks, payouts = [], None, defaultdict(list), np.zeros(2)
    infos, binary = [], {name: _shaped_like_actions(group) for name, group in worlds.spec.groups.items()}
    for trajectory, sums in play(worlds, random_players, seed, _LENGTH):
        infos += worlds.last_infos()
        everyone = {name: group.replace(trained=group.presence.acting) for name, group in trajectory.groups.items()}
        summaries.append(to_python(jax.jit(summarize)(trajectory.replace(groups=everyone), sums)))
        for name, group in everyone.items():
            masks[name].append(np.asarray(group.decision.mask)[np.asarray(group.trained)])
            binary[name] = [path for path in binary.get(name, ()) if _is_binary(group.decision.obs, path)]
        payouts += _payouts(trajectory, sums)
        deadline = deadline or time.monotonic() + _ENOUGH_SECONDS
        if len(summaries) == _ROLLOUTS or time.monotonic() > deadline:
            break
    groups = {name: add_up(s.groups[name] for s in summaries if name in s.groups) for name in worlds.spec.groups}
    total = add_up(s.replace(groups={}) for s in summaries).replace(groups=groups)
    counts, means = name_summary(total)
    forbidden = {name: float(np.mean(~allowed)) for name in masks if (allowed := np.concatenate(masks[name])).size}
    return (
        with_stats(counts | means, mean_stats(total) | mean_infos(infos, worlds.spec.groups)),
        forbidden,
        binary,
        bool(counts["episodes"] and payouts[0] < 1e-3 * payouts[1]),
    )


def _shaped_like_actions(group: GroupSpec) -> list[str]:
    """The entries of a Dict observation that are nested like the discrete actions, with a number for each choice."""
    widths = {
        name.removeprefix("action"): int(choices_of(part)[0].sum())
        for name, part in group.actions.parts.items()
        if not isinstance(part, spaces.Box)
    }
    sizes = {name: size_of(part) for name, part in group.actor_inputs.items()}
    paths = {name.removesuffix(ending) for name in sizes for ending in widths} - {"obs"}
    below = {path: {name.removeprefix(path): sizes[name] for name in sizes if _is_under(name, path)} for path in paths}
    return sorted(path for path in paths if below[path] == widths and len(widths) < len(sizes))


def _is_under(name: str, path: str) -> bool:
    return f"{name}.".startswith(f"{path}.")


def _is_binary(obs: Obs, path: str) -> bool:
    return all(np.isin(part, (0, 1)).all() for name, part in obs.items() if _is_under(name, path))


def _payouts(trajectory: Trajectory, sums: EpisodeStats) -> tuple[float, float]:
    """The summed absolute returns of finished episodes, and of their lives. In a zero-sum game the first is 0."""
    ended = {name: np.asarray(group.outcome.ended) for name, group in trajectory.groups.items()}
    apart = sum(np.abs(np.asarray(sums.groups[name].life_return)[flags]).sum() for name, flags in ended.items())
    return np.abs(np.asarray(sums.episode_return())[np.asarray(trajectory.world.done)]).sum(), apart


def _layout(part: Input) -> str:
    shape = part.prepared_shape
    if part.form == CNN:
        where = "" if len(part.axes) == 2 else f", {'last' if part.axes[2:] == (2,) else 'first'} (network.channels)"
        where = f" from a stack of {shape_of(part.space)[0]} frames" if len(part.axes) == 4 else where
        return f" as a picture of {shape[0]} x {shape[1]} with {shape[2]} channel{'s' * (shape[2] > 1)}{where}"
    if part.form == ATTENTION:
        return f" as a list of entities with {shape[1] - 1} features"
    count = math.prod(shape)
    return f" as {count:,} {'number' if isinstance(part.space, spaces.Box) else 'choice'}{'s' * (count > 1)}"


def _describe(spec: WorldSpec, config: Config, forbidden: dict[str, float], binary: dict[str, list[str]]) -> None:
    for name, group in spec.groups.items():
        say(f"Group '{printable(name)}': {group.capacity} slot{'s' * (group.capacity > 1)}")
        say(f"  observes {' '.join(str(group.observation_space).split())[:200]}")
        network = config.for_group(name).network
        for part, planned in (inputs := plan_inputs(group, network)).items():
            say(f"    {printable(part)} goes to {planned.encoder}{_layout(planned)}")
        say(f"  acts in  {' '.join(str(group.action_space).split())[:200]}")
        for pointer in plan_pointers(group, inputs, network):
            verb = "can learn to choose" if network.pointers is None else "chooses"
            say(f"    {printable(pointer.branch)} {verb} a row of {printable(pointer.entities)} (network.pointers)")
        if forbidden.get(name):
            say(f"  its action_mask forbids {100 * forbidden[name]:.3g}% of the actions")
        elif name in forbidden:
            say("  has no action_mask, or one that forbade nothing")
            for path in binary.get(name, ()) if config.env.mask is None else ():
                hint = f"{path} is shaped like the actions, with only 0 and 1. If it is their mask, set env.mask={path}"
                say(f"    {printable(hint)}")


def _say_statistics(seen: Metrics, spec: WorldSpec) -> None:
    """The totals, and the first few of the world's own. The figures by group and by ending are only returned."""
    groups = tuple(f"{name}/" for name in named_groups(spec.groups))
    keys = [key for key in seen if not key.startswith(groups) and not key.rpartition("/")[2].startswith(_BY_ENDING)]
    shown = keys[:_MOST_ROWS]
    width = max(map(len, shown))
    say("\n".join(f"{key:<{width}}  {format_number(seen[key]):>10}" for key in shown))
    if keys[_MOST_ROWS:]:
        say(f"({len(keys) - _MOST_ROWS} more are left out. In Python, jaxrl.check returns them all.)")
