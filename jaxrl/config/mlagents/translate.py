"""From a trainer config to jaxrl's own keys. docs/unity.md has the table."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl.config.mlagents import stock
from jaxrl.config.mlagents.stock import UNUSED, Stock
from jaxrl.config.section import Section
from jaxrl.config.unity import EDITOR, UNITY
from jaxrl.config.yaml_text import KeyPath

Keys = dict[str, Any]
_ROW_FACTOR = 4  # stock sequences begin with a life, and rows anywhere, so they need more room for the same reach
_FINAL_EPSILON = 0.1
_INITIAL_STD = 1 / 3  # stock actions have a deviation of 1, and are divided by 3
_ADAM_EPSILON = 1e-8  # PyTorch's
_NO_LIMIT = 10**6


def translate(given: Stock) -> Keys:
    """Behaviours that the config does not name get `default_settings`, or else the first behaviour's."""
    trainers, env = _trainers(given), given.env_settings
    shared = _learning(given.default_settings or trainers[0])
    parameters = given.parameter_randomization | given.environment_parameters
    criteria = [lesson.completion_criteria for own in parameters.values() for lesson in own.curriculum]
    start = given.checkpoint_settings.initialize_from
    return shared | {
        "seed": max(env.seed, 0),
        "total_steps": sum(own.max_steps for own in trainers),
        "init_from": start and str(given.checkpoint_settings.folder(start)),
        "env": {
            "id": UNITY + env.env_path if env.env_path else EDITOR,
            "num_envs": env.num_envs,
            "max_restarts": env.max_lifetime_restarts if env.max_lifetime_restarts >= 0 else _NO_LIMIT,
            "params": {name: list(map(_lesson, own.curriculum)) for name, own in parameters.items()},
        },
        "groups": {name: _differences(_learning(own), shared) for name, own in given.behaviors.items()},
        "self_play": next((_self_play(own.self_play) for own in trainers if own.self_play), False),
        "checkpoint": {"keep": max(own.keep_checkpoints for own in trainers)},
        "unity": {
            "buffer_size": min(own.hyperparameters.buffer_size for own in trainers),
            "padded_to": min(_padded_to(own) for own in trainers) or None,
            "args": env.env_args,
            "base_port": env.base_port,
            "num_areas": env.num_areas,
            "timeout": env.timeout_wait,
            "reset_on_lesson": any(own and own.require_reset for own in criteria),
            **given.engine_settings.model_dump(exclude={"no_graphics_monitor"}),
        },
    }


def translate_origins(origins: Mapping[KeyPath, str]) -> dict[KeyPath, str]:
    """For the keys whose mistakes only show later."""
    homes = {
        ("behaviors",): ("groups",),
        ("environment_parameters",): ("env", "params"),
        ("parameter_randomization",): ("env", "params"),
    }
    keys = {
        ("env_settings", "env_path"): ("env", "id"),
        ("env_settings", "num_envs"): ("env", "num_envs"),
        ("checkpoint_settings", "initialize_from"): ("init_from",),
    }
    keys |= {path: (*homes[path[:1]], path[1]) for path in origins if len(path) == 2 and path[:1] in homes}
    return {ours: origins[theirs] for theirs, ours in keys.items() if theirs in origins}


def notes(given: Stock) -> list[str]:
    """What the translation does not carry over exactly."""
    trainers, lines = _trainers(given), []
    if unused := list(dict.fromkeys(_unused(given))):
        lines.append(f"These keys have no effect in jaxrl: {', '.join(unused)}.")
    if len(trainers) > 1:
        lines.append("All behaviours train until their decisions add up to the sum of their max_steps.")
    if len({own.hyperparameters.buffer_size for own in trainers}) > 1:
        lines.append("All behaviours are updated together, by the smallest buffer_size.")
    if len({str(own.self_play and _self_play(own.self_play)) for own in trainers}) > 1:
        lines.append("The first self_play section applies to all behaviours.")
    return lines


def _trainers(given: Stock) -> list[stock.Trainer]:
    return list(given.behaviors.values()) or [given.default_settings or stock.Trainer()]


def _padded_to(trainer: stock.Trainer) -> int:
    memory = trainer.network_settings.memory
    return memory.sequence_length if memory else 0


def _learning(trainer: stock.Trainer) -> dict[str, Keys]:
    hyper, network = trainer.hyperparameters, trainer.network_settings
    memory = network.memory or stock.Memory(sequence_length=4)
    critic = "team" if trainer.trainer_type == "poca" else "shared" if hyper.shared_critic else "separate"
    return {
        "network": {
            "hidden": network.hidden_units,
            "layers": max(network.num_layers - 1, 1),  # each head has one more
            "memory": "lstm" if network.memory else "none",
            "memory_units": network.memory and memory.memory_size // 2,
            "critic": critic,
            "normalize_observations": network.normalize,
            "init": "fan_in",
            "initial_std": _INITIAL_STD,
        },
        "ppo": {
            "sequence_length": min(_ROW_FACTOR * memory.sequence_length, max(hyper.batch_size, memory.sequence_length)),
            "minibatch_size": hyper.batch_size,
            "epochs": hyper.num_epoch,
            "learning_rate": hyper.learning_rate,
            "learning_rate_schedule": hyper.learning_rate_schedule,
            "gamma": trainer.reward_signals.extrinsic.gamma,
            "gae_lambda": hyper.lambd,
            "clip": hyper.epsilon,
            "clip_schedule": hyper.epsilon_schedule or hyper.learning_rate_schedule,
            "final_clip": _FINAL_EPSILON,
            "entropy_coef": hyper.beta,
            "entropy_coef_schedule": hyper.beta_schedule or hyper.learning_rate_schedule,
            "adam_epsilon": _ADAM_EPSILON,
            "max_grad_norm": None,
        },
    }


def _differences(own: dict[str, Keys], shared: dict[str, Keys]) -> dict[str, Keys]:
    return {
        name: {key: value for key, value in keys.items() if value != shared[name][key]} for name, keys in own.items()
    }


def _self_play(given: stock.SelfPlay) -> Keys:
    return {
        "pool_size": given.window,
        "snapshot_every": given.save_steps,
        "latest_share": given.play_against_latest_model_ratio,
        "turn_length": given.team_change or 5 * given.save_steps,
        "initial_elo": given.initial_elo,
    }


def _lesson(lesson: stock.Lesson) -> Keys:
    given, criteria = lesson.value.sampler_parameters, lesson.completion_criteria
    samplers: dict[str, Keys] = {
        "constant": {"value": given.value},
        "uniform": {"uniform": [given.min_value, given.max_value]},
        "gaussian": {"normal": [given.mean, given.st_dev]},
        "multirangeuniform": {"uniform": given.intervals},
    }
    keys = samplers[lesson.value.sampler_type]
    if criteria is None:
        return keys
    measure = "progress" if criteria.measure == "progress" else f"{criteria.behavior}/life_return"
    return keys | {"until": {measure: criteria.threshold}, "window": max(criteria.min_lesson_length, 1)}


def _unused(value: Any) -> Iterator[str]:
    if isinstance(value, Section):
        for key, own in value:
            is_unused = UNUSED in type(value).model_fields[key].metadata
            yield from ([key] if own else []) if is_unused else _unused(own)
    elif isinstance(value, dict | list):
        for own in value.values() if isinstance(value, dict) else value:
            yield from _unused(own)
