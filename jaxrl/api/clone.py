"""`jaxrl.clone`: a run that has learnt from demonstrations alone."""

import os
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec

from jaxrl.api.train import Run
from jaxrl.config.load import ConfigSource
from jaxrl.config.schema import Config
from jaxrl.config.unity import EDITOR
from jaxrl.config.values import merged
from jaxrl.demos.origin import env_keys
from jaxrl.demos.reader import demonstrations_for, group_labels, read_recordings
from jaxrl.demos.recording import Demonstrations, Recording
from jaxrl.envs.registry import NO_WORLD, config_and_env, open_worlds
from jaxrl.envs.unity.episodes import PartyRule
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import ConfigError, Diverged, Interrupted, warning_scope
from jaxrl.launch.request import Request, read_request
from jaxrl.launch.resolve import apply_rules, resolve, say_choices
from jaxrl.launch.rules import WorldProbe
from jaxrl.launch.start import holding
from jaxrl.metrics.display import format_number, say
from jaxrl.metrics.loggers import MetricsLog
from jaxrl.metrics.names import Progress
from jaxrl.policy.model import Model, Weights, build_models, learning
from jaxrl.rollout.summary import Metrics, named_groups
from jaxrl.runtime import interrupts
from jaxrl.runtime.devices import jit_for_once
from jaxrl.slots.events import EpisodeRule
from jaxrl.slots.spec import SOLE_GROUP, GroupSpec, WorldSpec
from jaxrl.storage.run_config import write_config
from jaxrl.training.checkpointing import save_untrained
from jaxrl.training.cloning import epochs, hold_out, with_obs_moments
from jaxrl.training.hooks.logs import note_start
from jaxrl.training.warm_start import source_weights

_SECONDS_BETWEEN_LINES = 10


@warning_scope()
def clone(
    demos: str | os.PathLike[str],
    config: ConfigSource = None,
    *,
    env: object = None,
    run_dir: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> Run:
    """Train a policy by behavioural cloning, print how well it predicts held-out lives, and return the `Run`.

    You can evaluate or export the run, resume it with PPO, or name it in `init_from`. The arguments that are not listed
    here are those of `train`.

    Args:
        demos: A table with a row for each decision, a Unity `.demo` file, a folder of those, or `minari:ID`.
        config: The world and the network, as for `train`. If it names no world, the spaces come from `demos`.
    """
    given = config_and_env(config, env, overrides)[0]
    recordings = read_recordings(os.fspath(demos), given.unity)
    is_declared = False
    if not given.is_set("env.id") and (recordings[0].made_in or not _suit_the_default(recordings, given)):
        keys, is_declared = _world_of(recordings[0], given)
        overrides = {**overrides, **keys}
    with holding(read_request(config, env, overrides, run_dir, False, suffix="-cloned")) as request:
        settings, spec = _world(request, recordings, is_declared)
        say_choices(settings)
        models = learning(build_models(spec, settings))
        groups = {**spec.groups, **settings.groups}
        found = {name: demonstrations_for(model.group, recordings, groups) for name, model in models.items()}
        if not (by_group := {name: lives for name, lives in found.items() if lives is not None}):
            raise ConfigError(f"{demos} has no life of a group that learns.")
        if short := [name for name, lives in by_group.items() if len(lives) < 2]:
            raise ConfigError(f"{demos} has only one decision of '{short[0]}', so there is none to hold out.")
        for name in models.keys() - by_group.keys():
            say(f"There is no demonstration of '{name}', which stays untrained.")
        _learn(request, settings, models, by_group)
    return Run(request.folder.resolve())


def _learn(
    request: Request, config: Config, models: Mapping[str, Model], by_group: Mapping[str, Demonstrations]
) -> None:
    key, progress, started = jax.random.key(config.seed), Progress(), time.monotonic()
    weights: dict[str, Weights] = {name: jit_for_once(model.init)(key) for name, model in models.items()}
    earlier = source_weights(config, models, say) if config.init_from else {}
    weights |= {name: policy.overlay(weights[name], models[name]) for name, policy in earlier.items()}
    write_config(request.folder, config)
    note_start(request.folder)
    with closing(MetricsLog(request.folder, 0, 0)) as log, interrupts.stop_requests(None):
        line: Metrics = {}
        for name, demos in by_group.items():
            prefix, (learnt, held) = f"{name}/" * bool(named_groups(models)), hold_out(demos, config.seed)
            say(_describe(name, demos, held))
            fresh = weights[name] if name in earlier else with_obs_moments(learnt, models[name], weights[name])
            said_at = time.monotonic()
            for metrics, best in epochs(models[name], fresh, config.for_group(name).ppo, learnt, held, key):
                weights[name], figures = best
                progress.update, progress.wall_seconds = progress.update + 1, time.monotonic() - started
                line |= {"update": progress.update, "decisions": 0, "wall_seconds": progress.wall_seconds}
                log.write(line | {prefix + key: value for key, value in metrics.items()})
                if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                    say(f"Epoch {progress.update}. {_describe_fit(metrics)}")
                    said_at = time.monotonic()
                if interrupts.is_requested():
                    break
            if not np.isfinite(figures["held_out/loss"]):
                raise Diverged("The loss is not finite. Lower ppo.learning_rate, or keep normalisation on.")
            say(_describe_fit(figures))
            line |= {prefix + key: value for key, value in figures.items()}
        progress.update = line["update"] = progress.update + 1
        log.write(line)  # the last line is of the weights that are kept
        save_untrained(request.folder, config, models, weights, progress)
        if interrupts.is_requested():
            raise Interrupted(f"Stopped early. The best policy so far is saved in {request.name}.")
    say(f"Saved in {request.name}.")


def _world_of(recording: Recording, given: Config) -> tuple[dict[str, object], bool]:
    """Overrides that name the recording's world, under the user's keys, and whether the world has to stay closed."""
    if not isinstance(spec := recording.made_in, EnvSpec):
        return {"env.id": spec or NO_WORLD}, True
    keys, obstacle = env_keys(spec)
    if obstacle:
        say(f"{spec.id}, in which the data set was recorded, cannot be built here: {obstacle}")
    changes = {key: getattr(given.env, key) for key in ("kwargs", "wrappers") if given.is_set(f"env.{key}")}
    return {f"env.{key}": value for key, value in merged({"id": NO_WORLD} | keys, changes).items()}, bool(obstacle)


def _world(request: Request, recordings: list[Recording], is_declared: bool) -> tuple[Config, WorldSpec]:
    """Nobody has to press Play for recordings that declare their own spaces."""
    config = request.config
    if is_declared or config.env.id == NO_WORLD or config.env.id == recordings[0].made_in == EDITOR:
        spec = _declared(recordings, config)
        for name, group in spec.groups.items():
            say(f"By the demonstrations, '{name}' observes {group.observation_space} and acts in {group.action_space}.")
        worlds = Worlds()
        worlds.spec = spec
        worlds.is_python = worlds.is_resizable = config.env.id.startswith("gymnasium:")
        return apply_rules(config, WorldProbe(worlds, config)), spec
    with resolve(config, request.env, run_dir=request.folder) as (config, worlds):
        return config, worlds.spec


def _declared(recordings: list[Recording], config: Config) -> WorldSpec:
    groups, labels = {}, group_labels(recordings)
    for label in labels:
        recording = next(one for one in recordings if any(life.group == label for life in one.lives))
        lives = [life for life in recording.lives if life.group == label]
        name = next(iter(config.groups)) if len(labels) == len(config.groups) == 1 else label or SOLE_GROUP
        groups[name] = GroupSpec(name, 1, *recording.implied_spaces(lives))
    return WorldSpec(groups, rule=PartyRule() if config.is_unity else EpisodeRule())


def _suit_the_default(recordings: list[Recording], config: Config) -> bool:
    with suppress(ConfigError), open_worlds(config.for_playing(1)) as worlds:
        groups = worlds.spec.groups
        return any(demonstrations_for(group, recordings, groups) for group in groups.values())
    return False


def _describe(name: str, demos: Demonstrations, held: Demonstrations) -> str:
    lives = int(demos.born.sum())
    earned = f", with a mean return of {format_number(float(demos.reward.sum()) / lives)}" if demos.reward.any() else ""
    kept = f"{held.born.sum():,} of the lives are" if lives > 1 else f"Its last {len(held):,} decisions are"
    return (
        f"'{name}' has {len(demos):,} decisions in {lives:,} li{'ves' if lives > 1 else 'fe'}{earned}. {kept} held out."
    )


def _describe_fit(figures: Metrics) -> str:
    parts = []
    for name, word, form in [("accuracy", "accuracy", ".1%"), ("error", "root-mean-square error", ".3g")]:
        if (value := figures.get(f"held_out/{name}")) is not None:
            constant = figures[f"held_out/constant_{name}"]
            parts.append(f"{word} {value:{form}} (the best constant action has {constant:{form}})")
    return f"Held out: {', '.join(parts)}."
