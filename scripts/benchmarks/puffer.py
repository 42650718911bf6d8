"""PufferLib's side, as a module that speaks as `sb3` does. It needs pufferlib-core, and heavyball 1 for its Muon."""

import io
import sys
import tempfile
import time
from collections import deque
from contextlib import redirect_stdout
from typing import Any

from benchmarks.sb3 import EPISODES
from benchmarks.worlds import vector_cartpole

VECTOR = "vector CartPole"
# Its published defaults, which it does not change for Gymnasium's worlds.
_PUBLISHED: dict[str, Any] = {"optimizer": "muon", "learning_rate": 0.015, "gamma": 0.995, "gae_lambda": 0.9}
_PUBLISHED |= {"clip_coef": 0.2, "vf_coef": 2.0, "vf_clip_coef": 0.2, "max_grad_norm": 1.5, "ent_coef": 0.001}
_PUBLISHED |= {"adam_beta1": 0.95, "adam_beta2": 0.999, "adam_eps": 1e-8, "prio_alpha": 0.8, "prio_beta0": 0.2}
_PUBLISHED |= {"update_epochs": 1, "minibatch_size": 8192, "bptt_horizon": 64, "anneal_lr": True, "use_rnn": False}
_TUNED = {"CartPole-v1": {"gamma": 0.95, "learning_rate": 0.05}}  # for its own CartPole, written in C
_FIXED = {"device": "cpu", "precision": "float32", "batch_size": "auto", "max_minibatch_size": 32768}
_FIXED |= dict.fromkeys(("torch_deterministic", "cpu_offload", "compile"), False)
_FIXED |= {"vtrace_rho_clip": 1.0, "vtrace_c_clip": 1.0, "checkpoint_interval": 10**9}


def equal(world: str, worlds: str, ticks: str, minibatch: str, epochs: str, width: str, memory: str) -> None:
    sizes = {"bptt_horizon": int(ticks), "minibatch_size": int(minibatch), "update_epochs": int(epochs)}
    train(
        world,
        int(worlds),
        0,
        sizes | {"optimizer": "adam", "learning_rate": 1e-3, "use_rnn": memory == "lstm"},
        int(width),
    )


def published(world: str, seed: str) -> None:
    """With the fewest worlds that fill its minibatch."""
    train(world, _PUBLISHED["minibatch_size"] // _PUBLISHED["bptt_horizon"], int(seed), _TUNED.get(world, {}))


def train(world: str, count: int, seed: int, settings: dict[str, Any], width: int | None = None) -> None:
    """With a `width`, the network is like ours."""
    import gymnasium
    import pufferlib.emulation
    import pufferlib.models
    import pufferlib.pufferl
    import pufferlib.vector
    import torch

    returns = deque[float](maxlen=EPISODES)

    class Tally(gymnasium.Wrapper):
        total = 0.0

        def step(self, action: Any) -> Any:
            result = self.env.step(action)
            self.total += float(result[1])
            if result[2] or result[3]:
                returns.append(self.total)
                self.total = 0.0
            return result

    def make(buf: Any = None, seed: int = 0) -> Any:
        return pufferlib.emulation.GymnasiumPufferEnv(Tally(gymnasium.make(world, disable_env_checker=True)), buf=buf)

    class Vector(pufferlib.PufferEnv):
        def __init__(self) -> None:
            self.env = env = vector_cartpole(count)
            self.single_observation_space, self.single_action_space = (
                env.single_observation_space,
                env.single_action_space,
            )
            self.num_agents = self.agents_per_batch = count
            super().__init__()

        def reset(self, seed: int) -> Any:
            self.observations[:] = self.env.reset(seed=seed)[0]
            return self.observations, []

        def step(self, actions: Any) -> Any:
            self.observations[:], self.rewards[:], self.terminals[:], self.truncations[:], _ = self.env.step(actions)
            return self.observations, self.rewards, self.terminals, self.truncations, []

    torch.manual_seed(seed)
    worlds = Vector() if world == VECTOR else pufferlib.vector.make(make, backend="Serial", num_envs=count, seed=seed)
    policy = pufferlib.models.Default(worlds.driver_env, width or 128)
    if width:  # with a hidden layer in each head
        for head in ("decoder", "value"):
            setattr(
                policy, head, torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), getattr(policy, head))
            )
    if settings.get("use_rnn"):
        policy = pufferlib.models.LSTMWrapper(worlds.driver_env, policy)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):  # it draws a dashboard
        own = {"seed": seed, "env": world, "data_dir": folder, "total_timesteps": 10**8}
        trainer = pufferlib.pufferl.PuffeRL(_PUBLISHED | _FIXED | settings | own, worlds, policy)
        trainer.utilization.stop()  # a thread that would keep this process alive after an error
        trainer.print_dashboard = lambda *_, **__: None
        while True:
            started = time.perf_counter()
            trainer.evaluate()
            trainer.train()
            figures = time.perf_counter() - started, trainer.global_step, sum(returns) / EPISODES
            print(*figures, file=sys.__stdout__, flush=True)
            input()


if __name__ == "__main__":
    (equal if sys.argv[1] == "equal" else published)(*sys.argv[2:])
