"""Ratings from a round robin, by the model of Bradley and Terry on Elo's scale."""

from collections.abc import Mapping

import numpy as np

from jaxrl.deploy.intervals import Estimate, Series, bounds, resamples

_MEAN, _SCALE = 1200, 400 / np.log(10)
_NEWTON_STEPS = 30


def ratings(scores: Mapping[tuple[int, int], Series], players: int, episodes: int) -> list[Estimate]:
    """`scores` are the first player's of each pair. Every pair also gets one draw, so that a rout stays finite."""
    weights = np.concatenate([np.ones((1, episodes)), resamples(episodes)])
    won = np.zeros((len(weights), players, players))
    for (one, other), series in scores.items():
        for pair, results in (((one, other), series.values), ((other, one), 1 - series.values)):
            won[:, *pair] = weights @ np.bincount(series.episodes % episodes, results, episodes) + 0.5
    fitted = _MEAN + _SCALE * _strengths(won)
    if episodes < 2:
        return [Estimate(rating) for rating in fitted[0].tolist()]
    figures = np.stack([fitted[0], fitted[1:].std(0), *bounds(fitted[1:], episodes)], axis=1)
    return [Estimate(*row) for row in figures.tolist()]


def _strengths(won: np.ndarray) -> np.ndarray:
    """The most likely ones with a mean of 0, for each table of `[player, opponent]`."""
    games, strengths = won + won.mT, np.zeros(won.shape[:2])
    for _ in range(_NEWTON_STEPS):
        chances = 1 / (1 + np.exp(strengths[:, None] - strengths[..., None]))
        spread = games * chances * (1 - chances)
        curvature = np.eye(won.shape[1]) * spread.sum(-1, keepdims=True) - spread + 1  # the 1 holds the mean
        strengths += np.linalg.solve(curvature, (won - games * chances).sum(-1, keepdims=True))[..., 0].clip(-1, 1)
    return strengths - strengths.mean(-1, keepdims=True)
