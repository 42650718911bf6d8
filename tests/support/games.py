"""Board games played in PettingZoo itself, between a loaded policy and a scripted player."""

import numpy as np
import pettingzoo

LINES = [*np.arange(9).reshape(3, 3), *np.arange(9).reshape(3, 3).T, [0, 4, 8], [2, 4, 6]]


def at_random(obs, rng):
    return rng.choice(np.flatnonzero(obs["action_mask"]))


def wins_and_blocks(obs, rng):
    """At tic-tac-toe: it completes its own line if it can, or else its opponent's."""
    for marks in obs["observation"].reshape(9, 2).T:
        moves = [cell for line in LINES if marks[line].sum() == 2 for cell in line if obs["action_mask"][cell]]
        if moves:
            return rng.choice(moves)
    return at_random(obs, rng)


def play_games(game, policy, opponent, games):
    """The shares won and the shares lost, moving first and moving second. The policy takes its likeliest moves."""
    env, rng, rewards = pettingzoo.make("aec", game), np.random.default_rng(0), []
    for side in np.repeat(env.possible_agents, games):
        env.reset()
        policy.forget(side)
        while not any(env.terminations.values()):
            obs = env.observe(env.agent_selection)
            is_ours = env.agent_selection == side
            env.step(policy.act({side: obs}, deterministic=True)[side] if is_ours else opponent(obs, rng))
        rewards.append(env.rewards[side])
    return [(np.reshape(rewards, (2, games)) == reward).mean(1) for reward in (1, -1)]
