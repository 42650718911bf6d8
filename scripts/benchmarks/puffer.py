"""PufferLib's side, as a module that speaks as `sb3` does. It needs pufferlib-core, and heavyball 1 for its Muon."""

import io
import sys
import tempfile
import time
from collections import deque
from contextlib import redirect_stdout
from typing import Any

from benchmarks.sb3 import EPISODES

# Its published defaults, which it does not change for Gymnasium's worlds.
_PUBLISHED: dict[str, Any] = {"optimizer": "muon", "learning_rate": 0.015, "gamma": 0.995, "gae_lambda": 0.9}
_PUBLISHED |= {"clip_coef": 0.2, "vf_coef": 2.0, "vf_clip_coef": 0.2, "max_grad_norm": 1.5, "ent_coef": 0.001}
_PUBLISHED |= {"adam_beta1": 0.95, "adam_beta2": 0.999, "adam_eps": 1e-8, "prio_alpha": 0.8, "prio_beta0": 0.2}
_PUBLISHED |= {"update_epochs": 1, "minibatch_size": 8192, "bptt_horizon": 64, "anneal_lr": True, "use_rnn": False}
_TUNED = {"CartPole-v1": {"gamma": 0.95, "learning_rate": 0.05}}  # for its own CartPole, written in C
_FIXED = {"device": "cpu", "precision": "float32", "batch_size": "auto", "max_minibatch_size": 32768}
_FIXED |= dict.fromkeys(("torch_deterministic", "cpu_offload", "compile"), False)
_FIXED |= {"vtrace_rho_clip": 1.0, "vtrace_c_clip": 1.0, "checkpoint_interval": 10**9}


def equal(worlds: str, ticks: str, minibatch: str, epochs: str, steps: str, seed: str) -> None:
    sizes = {"bptt_horizon": int(ticks), "minibatch_size": int(minibatch), "update_epochs": int(epochs)}
    train("CartPole-v1", int(worlds), int(seed), sizes | {"optimizer": "adam", "learning_rate": 1e-3, "use_rnn": True})


def published(world: str, seed: str) -> None:
    """With the fewest worlds that fill its minibatch."""
    train(world, _PUBLISHED["minibatch_size"] // _PUBLISHED["bptt_horizon"], int(seed), _TUNED.get(world, {}))


def train(world: str, count: int, seed: int, settings: dict[str, Any]) -> None:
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

    torch.manual_seed(seed)
    worlds = pufferlib.vector.make(make, backend="Serial", num_envs=count, seed=seed)
    policy = pufferlib.models.Default(worlds.driver_env)
    if settings.get("use_rnn"):  # with a hidden layer in each head, as ours has
        for head in ("decoder", "value"):
            setattr(
                policy, head, torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.ReLU(), getattr(policy, head))
            )
        policy = pufferlib.models.LSTMWrapper(worlds.driver_env, policy)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):  # it draws a dashboard
        own = {"seed": seed, "env": world, "data_dir": folder, "total_timesteps": 20_000_000}
        trainer = pufferlib.pufferl.PuffeRL(_PUBLISHED | _FIXED | settings | own, worlds, policy)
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
