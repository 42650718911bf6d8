"""Against sb3-contrib's RecurrentPPO on Gymnasium's CartPole-v1, with one shared LSTM 128 and equal settings.

Run as a module, this is sb3's side. It prints the seconds, the steps and the recent return after each rollout,
and waits for a line before the next.
"""

import sys
import time
from typing import Any

GOAL, EPISODES = 475, 20


def train(worlds: int, ticks: int, minibatch: int, epochs: int, steps: int, seed: int) -> None:
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    network = {"shared_lstm": True, "enable_critic_lstm": False, "lstm_hidden_size": 128, "net_arch": [128]}
    model = RecurrentPPO(
        "MlpLstmPolicy",
        make_vec_env("CartPole-v1", worlds, seed=seed),
        n_steps=ticks,
        batch_size=minibatch,
        n_epochs=epochs,
        learning_rate=1e-3,
        ent_coef=0.01,
        seed=seed,
        stats_window_size=EPISODES,
        policy_kwargs=network | {"activation_fn": torch.nn.ReLU},
    )
    while model.num_timesteps < steps:
        started = time.perf_counter()
        model.learn(worlds * ticks, reset_num_timesteps=False)
        recent = sum(episode["r"] for episode in model.ep_info_buffer) / EPISODES
        print(time.perf_counter() - started, model.num_timesteps, recent, flush=True)
        input()


def equal_keys(worlds: int, ticks: int, minibatch: int, epochs: int, steps: int, seed: int) -> dict[str, Any]:
    return {
        "seed": seed,
        "total_steps": steps,
        "env.id": "gymnasium:CartPole-v1",
        "env.num_envs": worlds,
        "network.layers": 0,
        "ppo.rollout_length": ticks,
        "ppo.minibatch_size": minibatch,
        "ppo.epochs": epochs,
        "ppo.optimizer": "adam",
        "ppo.floor_steps": 0,
        "ppo.learning_rate": 1e-3,
        "ppo.learning_rate_schedule": "constant",
    }


if __name__ == "__main__":
    train(*map(int, sys.argv[1:]))
