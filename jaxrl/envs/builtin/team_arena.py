"""`arena` with `teams: 2`: two squads of respawning fighters contest the hill in the middle.

The fighters see and act as they do against scripted enemies, and each squad's armour has its own weakness. The
second squad sees the field turned half round, so that one policy can play both.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.envs.builtin.arena import BRIEFING_TICKS, HEALTH, MOVES, RANGE, WEAPONS, Arena, allowed, distances, nearest
from jaxrl.envs.builtin.pictures import draw_team_arena
from jaxrl.errors import ConfigError
from jaxrl.slots.contract import SlotEnv, TimeStep

HILL = 1  # its reach from the middle, in king's moves
AIM = (0.0, 0.9, 0.5)  # the chance to hit at each distance, from 0: two in one cell cannot aim at each other
MOVING_AIM = 0.5  # what is left of that for one who moves
HIT, MISS = 0.02, -0.01
KILL, HOLD = 0.1, 0.02  # points, won from the other squad: for a kill, and for each tick with more fighters on the hill


def arena(
    teams: int = 1, fighters: int = 4, enemies: int = 8, size: int = 13, respawn_delay: int = 6, time_limit: int = 100
) -> SlotEnv:
    """`fighters` is per team. With two teams there are no scripted `enemies`."""
    if teams not in (1, 2):
        raise ConfigError(f"env.kwargs.teams must be 1 or 2, not {teams!r}.")
    if teams == 2:
        return TeamArena(fighters, size, respawn_delay, time_limit)
    return Arena(fighters, enemies, size, respawn_delay, time_limit)


class TeamArenaState(NamedTuple):
    position: jax.Array  # [fighter, 2]
    health: jax.Array  # [fighter] 0 while dead
    clock: jax.Array  # [fighter] ticks since it was born, or since it died
    weapon: jax.Array  # [fighter] that it fired on this tick, from 1, or 0; only for the picture
    target: jax.Array  # [fighter, 2] of that shot
    weakness: jax.Array  # [team] the weapon with which it wounds the other
    points: jax.Array  # [team]
    kills: jax.Array
    tick: jax.Array


class TeamArena(SlotEnv):
    """The squad with more points at the time limit wins."""

    capacity: int
    observation_space, action_space, num_teams = Arena.observation_space, Arena.action_space, 2

    def __init__(self, fighters: int, size: int, respawn_delay: int, time_limit: int) -> None:
        self.capacity = 2 * fighters
        self.size, self.respawn_delay, self.time_limit = size, respawn_delay, time_limit
        self.team = np.repeat([0, 1], fighters)
        self._facing = (1 - 2 * self.team)[:, None]
        self._is_foe = self.team[:, None] != self.team
        row = np.stack([np.zeros(fighters, int), (2 * np.arange(fighters) + 1) * size // (2 * fighters)], axis=1)
        self._base = np.concatenate([row, size - 1 - row])

    def reset(self, key: jax.Array, params: Mapping[str, jax.Array]) -> tuple[TeamArenaState, TimeStep]:
        state = TeamArenaState(
            position=jnp.asarray(self._base),
            health=jnp.full(self.capacity, HEALTH),
            clock=jnp.zeros(self.capacity, int),
            weapon=jnp.zeros(self.capacity, int),
            target=jnp.asarray(self._base),
            weakness=jax.random.randint(key, (2,), 0, WEAPONS),
            points=jnp.zeros(2),
            kills=jnp.array(0),
            tick=jnp.array(0),
        )
        return state, self._timestep(state, jnp.zeros(self.capacity), jnp.zeros(2))

    def step(
        self, key: jax.Array, state: TeamArenaState, action: jax.Array, params: Mapping[str, jax.Array]
    ) -> tuple[TeamArenaState, TimeStep]:
        was_alive = state.health > 0
        state, reward = self._shoot(key, state, action)
        health = state.health
        position = jnp.clip(state.position + self._facing * jnp.asarray(MOVES)[action[:, 0]], 0, self.size - 1)
        died = was_alive & (health == 0)
        clock = jnp.where(died, 0, state.clock + 1)
        respawns = ~was_alive & (clock >= self.respawn_delay)
        on_hill = (health > 0) & (distances(position, jnp.full((1, 2), self.size // 2))[:, 0] <= HILL)
        holders, losses = (flags.reshape(2, -1).sum(1) for flags in (on_hill, died))
        points = KILL * losses[::-1] + HOLD * (holders > holders[::-1])
        state = state._replace(
            position=jnp.where(respawns[:, None], self._base, jnp.where(was_alive[:, None], position, state.position)),
            health=jnp.where(respawns, HEALTH, health),
            clock=jnp.where(respawns, 0, clock),
            points=state.points + points,
            kills=state.kills + died.sum(),
            tick=state.tick + 1,
        )
        return state, self._timestep(state, reward, points - points[::-1])

    def render(self, state: TeamArenaState) -> np.ndarray:
        return draw_team_arena(self, state, HEALTH, HILL)

    def _shoot(self, key: jax.Array, state: TeamArenaState, action: jax.Array) -> tuple[TeamArenaState, jax.Array]:
        """All fire at once, each at its nearest foe."""
        distance = self._to_foes(state)
        fired = (state.health > 0) & (action[:, 1] > 0) & (distance.min(1) <= RANGE)
        right = action[:, 1] - 1 == state.weakness[self.team]
        aim = jnp.asarray(AIM)[jnp.minimum(distance.min(1), RANGE)] * jnp.where(action[:, 0] > 0, MOVING_AIM, 1)
        hit = fired & right & (jax.random.uniform(key, aim.shape) < aim)
        wounds = ((distance.argmin(1)[:, None] == jnp.arange(self.capacity)) & hit[:, None]).sum(0)
        state = state._replace(
            health=jnp.maximum(state.health - wounds, 0),
            weapon=fired * action[:, 1],
            target=state.position[distance.argmin(1)],
        )
        return state, HIT * hit + MISS * (fired & ~right)

    def _to_foes(self, state: TeamArenaState) -> jax.Array:
        return jnp.where(self._is_foe & (state.health > 0), distances(state.position, state.position), self.size)

    def _timestep(self, state: TeamArenaState, reward: jax.Array, team_reward: jax.Array) -> TimeStep:
        alive, in_briefing = state.health > 0, (state.clock < BRIEFING_TICKS)[:, None]
        comrades = ~self._is_foe & ~np.eye(self.capacity, dtype=bool)
        turned = np.where(np.arange(3) == 0, 1, self._facing)[:, None]  # of a flag and an offset, the offset
        sightings = (nearest(state.position, state.position, alive & who) for who in (self._is_foe, comrades))
        obs = [
            self._facing * (2 * state.position / (self.size - 1) - 1),
            state.health[:, None] / HEALTH,
            jax.nn.one_hot(state.weakness[self.team], WEAPONS) * in_briefing,
            *((seen.reshape(self.capacity, -1, 3) * turned).reshape(self.capacity, -1) for seen in sightings),
        ]
        lead = jnp.round((state.points - state.points[::-1]) / HOLD)  # whole, so that equal sums draw
        out_of_time = state.tick >= self.time_limit
        return TimeStep(
            obs=jnp.concatenate(obs, axis=1),
            reward=reward,
            alive=alive,
            done=out_of_time,
            truncated=out_of_time,
            action_mask=allowed(in_briefing, self._to_foes(state).min(1) <= RANGE),
            team=self.team,
            team_reward=team_reward,
            team_result=(1 + jnp.sign(lead)) / 2,
            world_state=(state.position, state.health, state.weakness),
            stats={"kills": state.kills},
        )
