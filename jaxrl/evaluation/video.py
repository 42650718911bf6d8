"""Filming one world as it is played, and encoding the frames as a GIF."""

import copy
import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from PIL import Image

from jaxrl.config.schema import Config
from jaxrl.envs.adapters.world import Agent, TickReport, World, WorldBatch
from jaxrl.envs.host.worlds import LocalWorlds
from jaxrl.envs.jax.worlds import JaxWorlds
from jaxrl.envs.worlds import Worlds
from jaxrl.errors import ConfigError, ContractError, users_code
from jaxrl.rollout.collector import Conditions, PlayersFor
from jaxrl.rollout.device import DeviceCollector
from jaxrl.rollout.play import play as play_rollouts
from jaxrl.runtime.devices import jit_for_once
from jaxrl.slots.faults import raise_first

Frames = Iterator[tuple[Image.Image, bool]]  # each with whether it ends an episode
_LONGEST_SIDE = 640
_PAUSE_MS = 800  # on an episode's last frame
_LONGEST_FRAME_MS = 600_000  # the format holds little more


def frames_of(config: Config, worlds: Worlds, players_for: PlayersFor) -> Frames:
    """Without end."""
    if isinstance(worlds, JaxWorlds):
        return _jax_frames(config, worlds, players_for)
    return _host_frames(config, worlds, players_for)


def _jax_frames(config: Config, worlds: JaxWorlds, players_for: PlayersFor) -> Frames:
    if not callable(render := getattr(worlds.env, "render", None)):
        raise ConfigError(f"{config.env.id} cannot be drawn: it has no method render(state).")
    players, key = players_for(worlds.spec), jax.random.key(config.seed)
    worlds.resets_when_done = False  # or the episode's last state would never be seen
    collector, conditions = DeviceCollector(worlds, 1), Conditions(None, players.opponents)
    start = jit_for_once(partial(collector.reset, players))
    tick = jit_for_once(
        lambda weights, state, *rest: collector.collect(state, replace(players, weights=weights), *rest)
    )
    done = True
    while True:
        key, now = jax.random.split(key)
        if done:
            (state, faults), done = start(now), False
        else:
            state, trajectory, faults = tick(players.weights, state, now, conditions)
            done = bool(trajectory.world.done.any())
        if faults.found:
            players.raise_failures()
            raise_first(faults)
        yield _picture(partial(render, jax.tree.map(_first, state.worlds.env))), done


def _first(array: jax.Array) -> Any:
    return array[0] if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key) else np.asarray(array)[0]


class _Filmed(World):
    """It draws the world after each reset and each step, before anything else can happen to it."""

    def __init__(self, world: World, render: Callable[[], Any]) -> None:
        super().__init__(world.env)
        self._world, self._render, self.kind, self.mask_path = world, render, world.kind, world.mask_path
        self.takes_turns, self.may_pay_dead = world.takes_turns, world.may_pay_dead
        self.frames: list[tuple[Image.Image, bool]] = []

    def reset(self, seed: int | None) -> TickReport:
        if self.frames:
            self.frames[-1] = self.frames[-1][0], True
        return self._film(self._world.reset(seed))

    def step(self, actions: dict[Agent, Any]) -> TickReport:
        return self._film(self._world.step(actions))

    def spaces(self, agent: Agent) -> Any:
        return self._world.spaces(agent)

    def observe(self, agent: Agent) -> Any:
        return self._world.observe(agent)

    def method(self, name: str) -> Callable[..., object] | None:
        return self._world.method(name)

    def _film(self, report: TickReport) -> TickReport:
        # The picture may be drawn in the array that holds the observation. Infos may hold what cannot be copied.
        copied = copy.deepcopy(replace(report, infos={}, episode_info=None))
        self.frames.append((_picture(self._render), False))
        return replace(copied, infos=report.infos, episode_info=report.episode_info)


def _host_frames(config: Config, worlds: Worlds, players_for: PlayersFor) -> Frames:
    name = config.env.id
    if not isinstance(worlds, LocalWorlds) or worlds.is_vectorised:
        raise ConfigError(f"{name} runs its own worlds, so it cannot be filmed. Pass a single environment as env.id.")
    (world,) = worlds.batch.worlds
    if (render := world.method("render")) is None:
        raise ConfigError(f"{name} cannot be drawn: it has no method render().")
    filmed = _Filmed(world, render)
    for _ in play_rollouts(LocalWorlds(worlds.spec, config, WorldBatch([filmed])), players_for, config.seed, 1):
        ready, filmed.frames = filmed.frames, []
        yield from ready


def _picture(render: Callable[[], Any]) -> Image.Image:
    try:
        with users_code():
            drawn = render()
    except NotImplementedError:
        raise ConfigError("The world cannot be drawn: its render() is not implemented.") from None
    array = np.asarray(drawn)
    if array.dtype.kind not in "buif" or not array.size or not (array.ndim == 2 or array.shape[2:] in [(3,), (4,)]):
        sent = f"shape {array.shape}" if array.ndim else f"{drawn!r:.40}"
        advice = ' Make the environment with render_mode="rgb_array".' if drawn is None else ""
        raise ContractError(f"render must return an RGB array of [height, width, 3], but it returned {sent}.{advice}")
    if array.dtype.kind in "bf" and array.max() < 2:
        array = array * 255.0
    image = Image.fromarray(np.clip(array, 0, 255).astype(np.uint8)).convert("RGB")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    zoom = max(_LONGEST_SIDE // 2 // max(image.size), 1)  # a pixel a cell is too small to see
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)


def to_gif(frames: list[tuple[Image.Image, bool]], milliseconds: int) -> bytes:
    """One palette for all frames, so that nothing flickers and only what moves is stored again."""
    size, images, durations = frames[0][0].size, list[Image.Image](), list[int]()
    for image, is_last in frames:
        image = image if image.size == size else image.resize(size)
        if not images or image != images[-1]:
            images, durations = [*images, image], [*durations, 0]
        durations[-1] = min(durations[-1] + max(_PAUSE_MS * is_last, milliseconds), _LONGEST_FRAME_MS)
    colours = np.concatenate([image.quantize(255, Image.Quantize.FASTOCTREE).getpalette() or [] for image in images])
    distinct = np.unique(colours.astype(np.uint8).reshape(-1, 3), axis=0)
    palette = Image.fromarray(distinct[None]).quantize(255, Image.Quantize.MAXCOVERAGE)
    first, *rest = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return file.getvalue()
