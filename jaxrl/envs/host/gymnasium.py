"""Gymnasium environments, single and vectorised, as worlds of one agent."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from jaxrl.config.references import import_module
from jaxrl.envs.host.source import Agent, Source, TickReport, World, unpack
from jaxrl.envs.naming import Spaces
from jaxrl.errors import ConfigError, suggest
from jaxrl.slots.single import MASK_KEY, mask_in
from jaxrl.slots.spec import SOLE_GROUP

AGENT = SOLE_GROUP
_STEP = "obs, reward, terminated, truncated, info"


def factory(name: str) -> Callable[..., Any]:
    """`name` is `ID`, or `module:ID` where importing the module registers it."""
    module, _, env_id = name.rpartition(":")
    if module:
        import_module(module)
    versions = [spec for key, spec in gymnasium.registry.items() if env_id in (key, key.rpartition("-v")[0])]
    if not versions:
        hint = "" if module else " If a package registers it, write gymnasium:PACKAGE:ID."
        raise ConfigError(f"Gymnasium has no environment '{env_id}'. {suggest(env_id, gymnasium.registry)}{hint}")
    # The slot table checks all that Gymnasium's checker does, and words it better.
    # By its spec and not its id, which a worker may not have registered.
    return partial(gymnasium.make, max(versions, key=lambda spec: spec.version or 0), disable_env_checker=True)


def _report(obs: Any, mask: Any, reward: Any, terminated: Any, truncated: Any) -> TickReport:
    if terminated:
        return TickReport(rewards={AGENT: reward}, died=(AGENT,), done=True)
    if truncated:
        return TickReport(rewards={AGENT: reward}, truncated={AGENT: obs}, done=True)
    return TickReport({AGENT: (obs, mask)}, (), {AGENT: reward})


class GymnasiumWorld(World):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._action_masks = None
        with suppress(AttributeError):
            self._action_masks = env.get_wrapper_attr("action_masks")  # sb3-contrib's convention

    def reset(self, seed: int | None) -> TickReport:
        obs, info = unpack(self.env.reset(seed=seed), "reset", "obs, info")
        return TickReport({AGENT: (obs, self._mask(obs, info))})

    def step(self, actions: dict[Agent, Any]) -> TickReport:
        obs, reward, terminated, truncated, info = unpack(self.env.step(actions[AGENT]), "step", _STEP)
        return _report(obs, None if terminated or truncated else self._mask(obs, info), reward, terminated, truncated)

    def spaces(self, agent: Agent) -> Spaces:
        return self.env.observation_space, self.env.action_space

    def declared_agents(self) -> Iterable[Agent]:
        return (AGENT,)

    def _mask(self, obs: Any, info: Any) -> Any:
        mask = mask_in(obs, info)
        return self._action_masks() if mask is None and self._action_masks else mask


class VectorSource(Source):
    """A vectorised environment resets its own worlds, so each of ours only follows what it does."""

    worlds: list["_VectorWorld"]

    def __init__(self, env: VectorEnv) -> None:
        super().__init__([_VectorWorld(env, self) for _ in range(env.num_envs)])
        self._env = env
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        # `has_wrapper_attr`, because asking an async environment for what it lacks kills its workers.
        self._has_masks = hasattr(env.unwrapped, "call") and all(env.unwrapped.call("has_wrapper_attr", "action_masks"))
        self._idle_action = env.single_action_space.sample()

    def seed(self, seed: int) -> None:
        self._look(*unpack(self._env.reset(seed=seed), "reset", "obs, info"))

    def step(self, indices: Sequence[int], actions: list[dict[Agent, Any]]) -> Iterator[TickReport]:
        space, count = self._env.single_action_space, len(self.worlds)
        padded = [of_world.get(AGENT, self._idle_action) for of_world in actions]
        batch = concatenate(space, padded, create_empty_array(space, count))
        obs, rewards, terminated, truncated, info = unpack(self._env.step(batch), "step", _STEP)
        self._look(obs, info)
        ended = np.logical_or(terminated, truncated)
        for index, world in enumerate(self.worlds):
            final = info["final_obs"][index] if ended[index] and self._mode == AutoresetMode.SAME_STEP else None
            if not actions[index]:  # the step that only resets it is no transition
                yield TickReport({AGENT: world.now}, takes_time=False)
                continue
            seen, mask = world.now
            world.resets_next_step = ended[index] and self._mode == AutoresetMode.NEXT_STEP
            if ended[index] and self._mode == AutoresetMode.DISABLED:
                world.reset_alone = partial(self._reset_alone, index)
            yield _report(seen if final is None else final, mask, rewards[index], terminated[index], truncated[index])

    def _reset_alone(self, index: int) -> None:
        obs, info = self._env.reset(options={"reset_mask": np.arange(len(self.worlds)) == index})
        self._look(obs, info, only=index)

    def _look(self, obs: Any, info: dict[str, Any], only: int | None = None) -> None:
        masks = self._env.unwrapped.call("action_masks") if self._has_masks else None  # type: ignore[attr-defined]
        for index, seen in enumerate(iterate(self._env.observation_space, obs)):
            if only in (None, index):
                given = MASK_KEY in info and info.get(f"_{MASK_KEY}", [True] * len(self.worlds))[index]
                mask = mask_in(seen, {MASK_KEY: info[MASK_KEY][index]} if given else None)
                self.worlds[index].now = seen, masks[index] if mask is None and masks else mask


class _VectorWorld(World):
    can_rest = False

    def __init__(self, env: VectorEnv, source: VectorSource) -> None:
        super().__init__(env)
        self._source = source
        self.now: tuple[Any, Any] = (None, None)  # observation and mask
        self.resets_next_step = False
        self.reset_alone: Callable[[], None] | None = None

    def reset(self, seed: int | None) -> TickReport:
        """After a cut at `env.max_episode_ticks`, a new life begins where the old one stood."""
        if seed is not None and self is self._source.worlds[0]:
            self._source.seed(seed)
        reset_alone, self.reset_alone = self.reset_alone, None
        if reset_alone:
            reset_alone()
        return TickReport() if self.resets_next_step else TickReport({AGENT: self.now})

    def step(self, actions: dict[Agent, Any]) -> TickReport:
        raise TypeError("The worlds of a vectorised environment step together.")

    def spaces(self, agent: Agent) -> Spaces:
        return self.env.single_observation_space, self.env.single_action_space

    def declared_agents(self) -> Iterable[Agent]:
        return (AGENT,)
