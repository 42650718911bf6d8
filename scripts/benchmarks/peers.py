"""Other trainers at equal network and settings, where they are installed."""

import json
import subprocess
import sys
import time
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from importlib.util import find_spec
from itertools import islice, product
from types import ModuleType
from typing import Any

import jax
import numpy as np

from benchmarks import ours, puffer, sb3
from benchmarks.commands import SCRIPTS
from benchmarks.rigs import Loop, device_counts, device_trainer
from benchmarks.timing import Findings, Program, race, sized

_SB3_TARGETS = {(8, 128, 256, 4): 10, (64, 64, 1024, 2): 5}  # by worlds, ticks, minibatch and epochs
_TURNS, _UPDATES_A_TURN, _ENDLESS = 10, 3, 10**8


def against_sb3(found: Findings) -> None:
    if not is_installed(found, "sb3_contrib"):
        return
    for settings, target in _SB3_TARGETS.items():
        worlds, ticks, minibatch, epochs = settings
        name = f"{worlds} x {ticks}, minibatch {minibatch}, {epochs} epochs"
        keys = sb3.equal_keys(*settings, _ENDLESS, 0)
        seconds = in_turns({"jaxrl": jaxrl_with(keys), "sb3-contrib": (sb3, "equal", *settings, _ENDLESS, 0)})
        for trainer, taken in seconds.items():
            found.program(f"CartPole-v1, {name}: {trainer}", None, taken, worlds * ticks)
        found.ratio(f"Against sb3-contrib, {name}", seconds["sb3-contrib"] / seconds["jaxrl"], target)


def in_turns(commands: Mapping[Any, tuple[Any, ...]], turns: int = _TURNS) -> dict[Any, float]:
    """Each one's median seconds an update. A command is the arguments of `theirs`."""
    seconds: dict[Any, list[float]] = {name: [] for name in commands}
    with ExitStack() as stack:
        running = {name: stack.enter_context(closing(theirs(*command))) for name, command in commands.items()}
        for _ in range(turns):
            for name, updates in running.items():
                seconds[name] += [update[1] for update in islice(updates, _UPDATES_A_TURN)]
    return {name: float(np.median(times[_UPDATES_A_TURN:])) for name, times in seconds.items()}


def jaxrl_with(keys: Mapping[str, object]) -> tuple[ModuleType, str]:
    return ours, json.dumps(keys)


def against_pufferlib(found: Findings) -> None:
    if not is_installed(found, "pufferlib"):
        return
    vector = {"env.id": "benchmarks.worlds:vector_cartpole", "env.kwargs.count": 1024}
    cases: list[Any] = [
        ("CartPole-v1", (64, 64, 1024, 2), {"ppo.overlap": True}),
        (puffer.VECTOR, (1024, 16, 4096, 2), vector),
    ]
    for (world, sizes, keys), (width, memory) in product(cases, [(128, "lstm"), (64, "none")]):
        worlds, ticks, minibatch, epochs = sizes
        network = {"network.layers": 1, "network.hidden": width, "network.memory": memory, "ppo.sequence_length": ticks}
        keys = sb3.equal_keys(worlds, ticks, minibatch, epochs, _ENDLESS, 0) | network | keys
        seconds = in_turns({"jaxrl": jaxrl_with(keys), "pufferlib": (puffer, "equal", world, *sizes, width, memory)})
        name = f"{world}, {worlds} x {ticks}, minibatch {minibatch}, {epochs} epochs, width {width}, memory {memory}"
        for trainer, taken in seconds.items():
            found.program(f"{name}: {trainer}", None, taken, worlds * ticks)
        found.ratio(f"Against pufferlib-core, {name}", seconds["pufferlib"] / seconds["jaxrl"], 2)


def against_memorax(found: Findings) -> None:
    """On gymnax's CartPole. Its actor and critic are separate networks, so ours are too."""
    if not (is_installed(found, "memorax") and is_installed(found, "gymnax")):
        return
    worlds, ticks, minibatch = sized(64, 4096), 64, sized(1024, 32768)
    keys: dict[str, Any] = {"env.num_envs": worlds, "network.critic": "separate", "ppo.minibatch_size": minibatch}
    source = {"env": "gymnax:CartPole-v1"}
    loops = {end: Loop(device_trainer(source, devices=count, **keys)) for end, count in device_counts().items()}
    agent = _memorax_agent(worlds, ticks, worlds * ticks // minibatch)
    start = agent.init(jax.random.key(0))
    theirs = Program(jax.jit(lambda key, state: agent.train(key, state, worlds * ticks)[:2]), *start)
    seconds = race({**loops, "memorax": lambda: theirs(*start)})
    found.program("gymnax CartPole: memorax", theirs, seconds["memorax"], worlds * ticks)
    for end, loop in loops.items():
        found.program(f"gymnax CartPole: jaxrl{end}", loop.program, seconds[end], worlds * ticks)
        found.ratio(f"Against memorax, one agent, every slot alive{end}", seconds["memorax"] / seconds[end], 1.5)


def is_installed(found: Findings, module: str) -> bool:
    if find_spec(module) is None:
        found.notes.append(f"{module} is not installed, so it was not measured.")
    return find_spec(module) is not None


def theirs(module: ModuleType, *settings: object) -> Generator[tuple[float, float, float], None, None]:
    """The seconds so far, those of this update, and the recent return. It waits until the next is asked for."""
    command, started = [sys.executable, "-m", module.__name__, *map(str, settings)], time.perf_counter()
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=SCRIPTS, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            for line in process.stdout or ():
                seconds, _, recent = map(float, line.split())
                yield time.perf_counter() - started, seconds, recent
                print(file=process.stdin, flush=True)
            if process.wait():
                raise SystemExit(f"{module.__name__} failed with the error above. Use --only to leave it out.")
        finally:
            process.kill()


class _FiveValues:
    """gymnax's `step` as memorax expects it, with one flag for both kinds of ending."""

    def __init__(self, env: Any) -> None:
        self._env, self.reset, self.action_space = env, env.reset, env.action_space

    def step(self, *arguments: Any) -> tuple[Any, ...]:
        obs, state, reward, terminated, truncated, _ = self._env.step(*arguments)
        return obs, state, reward, terminated | truncated, {}


def _memorax_agent(worlds: int, ticks: int, minibatches: int) -> Any:
    import gymnax
    import optax
    from flax import linen
    from memorax.algorithms import PPO, PPOConfig
    from memorax.networks import MLP, RNN, FeatureExtractor, Network, heads

    def network(last: Any) -> Any:
        class Head(linen.Module):
            loss = staticmethod(heads.VNetwork().loss)

            @linen.compact
            def __call__(self, x: jax.Array, **unused: Any) -> Any:
                return last()(MLP(128)(x))

        return Network(FeatureExtractor(observation_extractor=MLP(128)), RNN(linen.OptimizedLSTMCell(128)), Head())

    env, params = gymnax.make("CartPole-v1")
    sizes = {
        "num_envs": worlds,
        "num_eval_envs": 0,
        "num_steps": ticks,
        "num_minibatches": minibatches,
        "update_epochs": 2,
    }
    loss = {"normalize_advantage": True, "clip_coef": 0.2, "clip_vloss": False, "ent_coef": 0.01, "vf_coef": 0.5}
    config = PPOConfig(name="ppo", gamma=0.99, gae_lambda=0.95, **sizes, **loss)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2e-3))
    actor, critic = network(lambda: heads.Categorical(2)), network(heads.VNetwork)
    return PPO(config, _FiveValues(env), params, actor, critic, optimizer, optimizer)
