"""The worlds of `eval.every`, which share nothing with those that are trained in."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import jax
from gymnasium.vector import VectorEnv

from jaxrl.config.schema import Config
from jaxrl.config.values import merged
from jaxrl.envs.adapters.recognition import is_python
from jaxrl.envs.host.copies import copier
from jaxrl.envs.host.layout import spaces_by_group
from jaxrl.errors import ConfigError
from jaxrl.evaluation.players import PolicySource
from jaxrl.evaluation.scoring import Evaluator
from jaxrl.evaluation.session import EvalSession, open_eval_session
from jaxrl.policy.fixed import FrozenModel
from jaxrl.policy.model import Model, Weights
from jaxrl.rollout.collector import PlayersFor
from jaxrl.rollout.summary import Metrics
from jaxrl.runtime import cluster
from jaxrl.runtime.devices import jit_for_once
from jaxrl.runtime.global_rng import restoring_globals
from jaxrl.slots.spec import Spaces
from jaxrl.training.setup import Setup


class HeldOut:
    def __init__(self, session: EvalSession) -> None:
        self._session = session
        self._built: dict[tuple[str, ...], tuple[Evaluator, PlayersFor]] = {}  # by the groups that learn

    def compile_ahead(self, setup: Setup, weights: Mapping[str, Weights]) -> None:
        if not self._built:  # a sweep's members share it
            types = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), weights)
            evaluator, players_for = self._evaluator(setup, types)
            with restoring_globals():
                evaluator.compile_ahead(players_for)

    def score(self, setup: Setup, weights: Mapping[str, Weights]) -> Metrics:
        (evaluator, players_for), settings = self._evaluator(setup, weights), setup.config.eval
        with restoring_globals():
            return evaluator.episodes(players_for, settings.seed, settings.episodes).result(with_intervals=False)

    def _evaluator(self, setup: Setup, weights: Mapping[str, Weights]) -> tuple[Evaluator, PlayersFor]:
        if (names := tuple(weights)) not in self._built:
            models: dict[str, Model] = {name: FrozenModel(one.group, one) for name, one in setup.learning.items()}
            # Under self-play the opponent is random, since a policy is always even with itself.
            against = PolicySource() if setup.config.self_play.enabled else None
            players_for = self._session.players((models, {}), against, setup.config.eval.deterministic)
            self._built[names] = Evaluator(self._session.worlds, jit=partial(jit_for_once, level=1)), players_for
        evaluator, players_for = self._built[names]
        return evaluator, lambda spec: replace(players_for(spec), weights=weights)


def held_out_env(config: Config, env: object) -> object:
    """The `env` for `open_held_out`. A ready-made one is copied, so call this before the run's worlds disturb it."""
    if not config.eval.every or not cluster.is_leader():
        return env
    if config.is_unity or isinstance(env, VectorEnv):
        raise _cannot_be_seeded(config)
    if env is None or callable(env):
        return env
    if config.eval.kwargs:
        raise ConfigError(f"{config.env.id} is built already, so eval.kwargs cannot be used. Pass what makes it.")
    return copier(env) if is_python(env) else env


@contextmanager
def open_held_out(setup: Setup, env: object, known: Mapping[str, Spaces] | None) -> Iterator[HeldOut | None]:
    """Of several processes, only the first evaluates."""
    config, held_out = setup.config, None
    with ExitStack() as stack:
        with cluster.propagate_errors():
            if config.eval.every and cluster.is_leader():
                keys = {"seed": config.eval.seed, "env.kwargs": merged(config.env.kwargs, config.eval.kwargs)}
                played, most_worlds = config.with_keys(keys), config.eval.episodes
                opening = open_eval_session(played, env, {}, most_worlds, known=known, roles=setup.roles)
                session = stack.enter_context(opening)
                _check_worlds(session, setup)
                held_out = HeldOut(session)
        yield held_out


def _check_worlds(session: EvalSession, setup: Setup) -> None:
    if not session.worlds.has_cases:
        raise _cannot_be_seeded(setup.config)
    found, trained = spaces_by_group(session.worlds.spec.groups), spaces_by_group(setup.spec.groups)
    if not found.keys() & setup.learning.keys() or any(trained.get(name, one) != one for name, one in found.items()):
        raise ConfigError(f"With eval.kwargs the world has other groups or spaces: {found}, and not {trained}.")


def _cannot_be_seeded(config: Config) -> ConfigError:
    return ConfigError(
        f"eval.every needs worlds whose episodes can be seeded one by one, and {config.env.id} runs its own. Run "
        "`jaxrl eval` on the checkpoints instead."
    )
