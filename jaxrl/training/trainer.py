"""The step, compiled and sharded over the run's devices, with what has to happen in Python before it."""

import copy
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.stages import Compiled

from jaxrl.arrays.packed import pad_to
from jaxrl.config.schema import Config
from jaxrl.demos.recording import Demonstrations
from jaxrl.policy.model import Weights
from jaxrl.ppo.learner import SignalState
from jaxrl.rollout.collector import PLAIN, TRAINING_STREAM, Conditions, Feed
from jaxrl.rollout.players import Players
from jaxrl.runtime import cluster
from jaxrl.runtime.backend import backend
from jaxrl.runtime.devices import jit_for_once, jit_step, options_for
from jaxrl.runtime.interrupts import interruptible
from jaxrl.runtime.sharding import BY_TICK, BY_WORLD, SHARED, Specs
from jaxrl.selfplay.league import add_new_groups
from jaxrl.slots.faults import Faults, raise_first
from jaxrl.slots.spec import WorldSpec
from jaxrl.training.held_out import HeldOut
from jaxrl.training.setup import Setup
from jaxrl.training.state import Episodes, TrainState, UpdateReport
from jaxrl.training.step import NO_DEMOS, Demos, Hypers, Learners, split_key, step


class Update(NamedTuple):
    state: TrainState
    played: dict[str, Weights]  # the weights that played the rollout
    report: UpdateReport


class Rollout(NamedTuple):
    feed: Feed
    spec: WorldSpec  # as it ended
    newcomers: Learners  # of the groups that first appeared in it


Inputs = tuple[TrainState, Hypers, Feed]
STATE: Specs = TrainState(SHARED, SHARED, BY_WORLD)
_FAULTS: Specs = Faults(SHARED, BY_TICK, SHARED)
_UPDATE: Specs = Update(STATE, SHARED, UpdateReport(SHARED, SHARED, SHARED, SHARED, _FAULTS))


class Trainer:
    def __init__(self, setup: Setup, held_out: HeldOut | None = None) -> None:
        self.held_out = held_out
        self.setup, self.collector, self.layout = setup, setup.collector, setup.collector.layout
        # Running ahead starts a step before the last one's report is read, so the step cannot donate its state. It is
        # off with several processes: they synchronise on the devices between updates, which such a step would delay.
        self.runs_ahead = self.collector.is_compiled and backend().runs_ahead and cluster.process_count() == 1
        # A run that overlaps keeps its state too, to save it if the worlds hang while the step is under way.
        keeps_state = self.runs_ahead or setup.config.ppo.overlap
        self.step = jit_step(self._sharded_step, donate_argnums=() if keeps_state else (0,))
        self._compiled: tuple[Setup, Callable[..., Update]] | None = None
        self.traces: list[None] = []  # one for each compilation, and shared with its variants
        self._new_learners = jit_for_once(lambda names, key: self.setup.new_learners(names, key), static_argnums=0)
        self._reset = jit_for_once(self.layout.shard(self._reset_one_device, SHARED, (BY_WORLD, _FAULTS)))
        self._collect_key = jax.jit(lambda key: split_key(key)[1])
        self._demos: dict[int, Demonstrations] = {}  # on the devices, by the id of their copy in the `DemoCache`
        self._upload = lru_cache(256)(lambda number: self.layout.place(jax.device_put(number), SHARED))

    def variant(self, config: Config) -> Self:
        """A trainer for another config, which shares this one's compiled programs."""
        other = copy.copy(self)
        other.setup = self.setup.variant(config)
        return other

    def new_learners(self, key: jax.Array, names: Collection[str]) -> Learners:
        return self._new_learners(tuple(name for name in self.setup.learning if name in names), key)

    def with_exploration(self, steps: int) -> "Trainer":
        """A trainer of the same worlds that adds RND until `steps` decisions. It compiles its own step."""
        self.collector.keep_next_obs()
        trainer = Trainer(replace(self.setup, exploration_steps=steps), self.held_out)
        trainer.traces = list(self.traces)
        return trainer

    def with_fresh_signals(self, state: TrainState) -> TrainState:
        def signal_states(key: jax.Array) -> dict[str, dict[str, SignalState]]:
            return {name: new.signals for name, new in self.setup.new_learners(list(state.learners), key).items()}

        fresh = jit_for_once(signal_states)(self.layout.local_part(state.key))
        fresh = self.layout.place(fresh, SHARED)
        return state.replace(
            learners={name: old.replace(signals=fresh[name] | old.signals) for name, old in state.learners.items()}
        )

    def reset(self, key: jax.Array, update: int, conditions: Conditions) -> Episodes:
        """New episodes, for a run that has had `update` updates."""
        if not update and not self.setup.config.init_from:
            self.collector.worlds.rewind(self.collector.length)
        self.collector.open([self.setup.config.seed, TRAINING_STREAM, update], conditions)
        episodes, faults = self._reset(*self.layout.place((key, conditions), SHARED))
        self.raise_faults(faults)
        return episodes

    def episode_types(self, conditions: Conditions) -> Episodes:
        """The shapes and types of this process's part."""
        types = jax.eval_shape(self._reset_one_device, jax.eval_shape(jax.random.key, 0), conditions)[0]
        return jax.tree.map(lambda like: jax.ShapeDtypeStruct((self.layout.rows, *like.shape[1:]), like.dtype), types)

    def advance(self, state: TrainState, decisions: int, conditions: Conditions) -> Update:
        """Play a rollout and learn from it, `decisions` into the run. `state` may be donated."""
        inputs = self.inputs(state, decisions, conditions)
        return (
            self.step_for(inputs)(*inputs) if self.collector.is_compiled else self.step(*inputs, self._placed_demos())
        )

    def step_for(self, inputs: Inputs) -> Callable[..., Update]:
        """`step`, compiled for the present setup with the options that suit the run's length. It takes `inputs`."""
        if self._compiled is None or self._compiled[0] is not self.setup:
            demos, options = self._placed_demos(), options_for(self.setup.config.total_steps)
            compiled = self._compile(self.step.lower(*inputs, demos), inputs[0], options)
            self._compiled = self.setup, lambda *inputs: compiled(*inputs, demos)
        return self._compiled[1]

    def play(self, weights: dict[str, Weights], key: jax.Array, conditions: Conditions) -> Rollout:
        """Python worlds play here, and may gain slots and groups on the way. `key` is the state's."""
        setup, newcomers = self.setup, Learners()

        def players_for(spec: WorldSpec) -> Players:
            nonlocal setup
            if spec is not setup.spec:
                setup = replace(setup, spec=spec)
                if new := [name for name in setup.learning if name not in weights | newcomers]:
                    newcomers.update(jit_for_once(partial(setup.new_learners, new))(key))
            playing = weights | {name: learner.weights for name, learner in newcomers.items()}
            if opponents := conditions.opponents:
                opponents = opponents.replace(pool=add_new_groups(opponents.pool, playing, len(opponents.chances) - 1))
            return setup.players(playing, opponents)

        collect_key = key if self.collector.is_compiled else self._collect_key(key)  # JAX worlds draw in the step
        with interruptible():
            feed = self.collector.prepare(players_for, collect_key, conditions)
        return Rollout(feed, setup.spec, newcomers)

    def inputs(self, state: TrainState, decisions: int, conditions: Conditions) -> Inputs:
        weights, key = self.layout.local_part((state.weights, state.key))
        return self.inputs_from(state, decisions, self.play(weights, key, conditions))

    def inputs_from(self, state: TrainState, decisions: int, rollout: Rollout) -> Inputs:
        """The setup and the state grow as the worlds did in that rollout."""
        layout = self.layout
        if rollout.spec is not self.setup.spec:
            self.setup = replace(self.setup, spec=rollout.spec)
            rows = max(self.collector.worlds.count, layout.rows)
            types = jax.eval_shape(partial(self.setup.new_episodes, None, rows))
            episodes = jax.device_put(pad_to(layout.local_part(state.episodes, BY_WORLD), types))
            state = state.replace(learners=state.learners | rollout.newcomers, episodes=episodes)
        hypers = jax.tree.map(self._upload, self.setup.hypers(decisions))  # most are the same for the whole run
        return layout.place((state, hypers, rollout.feed), self.specs(rollout.feed))

    def specs(self, feed: Feed) -> Specs:
        """How the step's `inputs` are sharded."""
        return STATE, SHARED, self.collector.specs(feed)

    def batched_step(self, count: int) -> Callable[[list[Inputs]], list[Update]]:
        """One step for `count` runs. They are stacked only inside it, so each keeps the state it would have alone."""

        def steps(inputs: list[Inputs], demos: Demos) -> list[Update]:
            step_one_run = partial(self._step_one_device, demos=demos)
            stacked = jax.vmap(step_one_run)(*jax.tree.map(lambda *arrays: jnp.stack(arrays), *inputs))
            return [jax.tree.map(lambda array, index=index: array[index], stacked) for index in range(count)]

        sharded = self.layout.shard(steps, ([self.specs(PLAIN)] * count, SHARED), [_UPDATE] * count)
        demos, compiled = self._placed_demos(), None

        def step(inputs: list[Inputs]) -> list[Update]:
            nonlocal compiled
            compiled = compiled or self._compile(jit_step(sharded).lower(inputs, demos), inputs[0][0])
            return compiled(inputs, demos)

        return step

    def raise_faults(self, faults: Faults) -> None:
        if faults.found:
            self.setup.players({}).raise_failures()
            raise_first(self.layout.gather(faults))

    def _compile(self, step: jax.stages.Lowered, state: TrainState, options: dict[str, Any] | None = None) -> Compiled:
        """XLA's first passes need one core and no GIL, so the evaluation is traced and compiled meanwhile."""
        if not self.setup.config.eval.every:
            return step.compile(options)
        with ThreadPoolExecutor(1, "jaxrl-compile") as thread, cluster.propagate_errors():
            compiled = thread.submit(step.compile, options)
            if self.held_out:  # only the first process evaluates
                self.held_out.compile_ahead(self.setup, state.weights)
        return compiled.result()

    def _placed_demos(self) -> Demos:
        """They are arguments of the step, since constants would be compiled into the program."""

        def place(demos: Demonstrations) -> Demonstrations:
            if id(demos) not in self._demos:
                self._demos[id(demos)] = self.layout.place(jax.device_put(demos), SHARED)
            return self._demos[id(demos)]

        return jax.tree.map(place, self.setup.demos, is_leaf=lambda node: isinstance(node, Demonstrations))

    def _sharded_step(self, state: TrainState, hypers: Hypers, feed: Feed = PLAIN, demos: Demos = NO_DEMOS) -> Update:
        sharded = self.layout.shard(self._step_one_device, (*self.specs(feed), SHARED), _UPDATE)
        return sharded(state, hypers, feed, demos)

    def _step_one_device(self, state: TrainState, hypers: Hypers, feed: Feed, demos: Demos) -> Update:
        """After a fault the state is returned unchanged, so there is always a valid one to save.

        A trainer that runs ahead returns nothing of the old state, which its caller still has.
        """
        self.traces.append(None)
        stepped, report = step(self.setup, state, hypers, feed, demos)
        if self.runs_ahead:
            return Update(stepped, {}, report)
        return Update(jax.lax.cond(report.faults.found, lambda: state, lambda: stepped), state.weights, report)

    def _reset_one_device(self, key: jax.Array, conditions: Conditions) -> tuple[Episodes, Faults]:
        play, faults = self.collector.reset(self.setup.players({}, conditions.opponents), key, conditions)
        return self.setup.new_episodes(play, self.collector.worlds_per_device), faults
