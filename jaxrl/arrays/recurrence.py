"""A linear recurrence along the first axis: step by step on a CPU, and as a parallel scan on an accelerator."""

import jax
import jax.numpy as jnp

from jaxrl.runtime.backend import backend

_RADIX = 4  # terms that one kernel joins. More take fewer kernels, and each reads more


@jax.custom_vjp
def linear_recurrence(decay: jax.Array, drive: jax.Array) -> jax.Array:
    """All of `y[t] = decay[t] · y[t - 1] + drive[t]`, from 0."""
    return _solve(decay, drive, 1)


def _forward(decay: jax.Array, drive: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    result = _solve(decay, drive, 1)
    return result, (decay, result)


def _backward(saved: tuple[jax.Array, jax.Array], of_result: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same recurrence, from the end."""
    decay, result = saved
    of_drive = _solve(_shifted(decay, -1), of_result, -1)
    return of_drive * _shifted(result, 1), of_drive


linear_recurrence.defvjp(_forward, _backward)


def _solve(decay: jax.Array, drive: jax.Array, direction: int) -> jax.Array:
    if backend().is_accelerator:
        return _parallel(decay, drive, direction)

    def step(before: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        after = now[0] * before + now[1]
        return after, after

    return jax.lax.scan(step, jnp.zeros_like(drive[0]), (decay, drive), reverse=direction < 0)[1]


def _parallel(decay: jax.Array, drive: jax.Array, direction: int) -> jax.Array:
    """Hillis and Steele's scan. JAX's `associative_scan` does less arithmetic, in several times as many kernels."""
    span = 1  # steps that each entry has summed up so far
    while span < len(drive):
        # Or the compiler would compute the last pass anew for each shift of it.
        decay, drive = last_decay, last_drive = jax.lax.optimization_barrier((decay, drive))
        for shift in range(span, min(_RADIX * span, len(drive)), span):
            drive += decay * _shifted(last_drive, direction * shift)
            decay *= _shifted(last_decay, direction * shift)
        span *= _RADIX
    return drive


def _shifted(array: jax.Array, steps: int) -> jax.Array:
    """`result[t] = array[t - steps]`, or 0 where there is none."""
    return jax.lax.pad(array, jnp.zeros((), array.dtype), [(steps, -steps, 0)] + [(0, 0, 0)] * (array.ndim - 1))
