"""Scaling observations and values by their running moments."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.arrays.moments import Moments

OBS_LIMIT = 5.0  # standard deviations; it keeps a rare or a new value from swamping the rest
_ROUNDING = 1e-4  # of the mean, up to a mean of 1: what varies by less is likely to be a simulator's rounding


def least_variance(moments: Moments, least_spread: float) -> jax.Array:
    return jnp.square(jnp.maximum(least_spread, _ROUNDING * jnp.minimum(jnp.abs(moments.mean), 1)))


def obs_factor(moments: Moments, least_spread: float) -> jax.Array:
    return jax.lax.rsqrt(moments.variance + least_variance(moments, least_spread))


def normalize(values: jax.Array, moments: Moments, least_spread: float) -> jax.Array:
    return jnp.clip((values - moments.mean) * obs_factor(moments, least_spread), -OBS_LIMIT, OBS_LIMIT)


def value_scale(moments: Moments) -> jax.Array:
    """The returns' spread. It has a floor, or returns that are nearly all equal would be magnified without end."""
    return jnp.maximum(jnp.sqrt(moments.variance), jnp.maximum(0.1 * jnp.abs(moments.mean), 1e-6))


def to_reward_units(values: jax.Array, moments: Moments) -> jax.Array:
    return values * value_scale(moments) + moments.mean


def preserve_values(layer: dict[str, Any], old: Moments, new: Moments) -> dict[str, Any]:
    """The critic's last layer, changed so that it predicts under `new` what it did under `old`.

    This is PopArt (van Hasselt et al., 2016, "Learning values across many orders of magnitude").
    """
    ratio = value_scale(old) / value_scale(new)
    shift = (old.mean - new.mean) / value_scale(new)
    return {"kernel": layer["kernel"] * ratio, "bias": layer["bias"] * ratio + shift}
