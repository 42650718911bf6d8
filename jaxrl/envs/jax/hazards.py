"""Code in a JAX world that a GPU's compiler is known to get wrong, or that is not compiled at all.

docs/accelerators.md has the evidence.
"""

import re
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Var

LOST_ABS = (
    "The world takes the maximum of integers' absolute values, as in abs(a - b).max(). On this card NVIDIA's assembler "
    "can lose the abs, and the world then follows other rules than on a CPU. Convert to float32 before the abs."
)
_REARRANGING = {"slice", "dynamic_slice", "gather", "squeeze", "reshape", "transpose", "broadcast_in_dim", "unstack"}


def can_lose_abs(device: Any) -> bool:
    """Hopper and later cards, which have an instruction for the largest of three integers."""
    return bool(re.match(r"(9|\d\d)\.", str(getattr(device, "compute_capability", ""))))


def has_max_of_abs(jaxpr: Any) -> bool:
    absolute: set[Var] = set()
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        takes_one = any(isinstance(var, Var) and var in absolute for var in equation.invars)
        if (takes_one and name in ("max", "reduce_max")) or any(map(has_max_of_abs, _inner(equation))):
            return True
        is_abs = name == "abs" and jnp.issubdtype(getattr(equation.outvars[0].aval, "dtype", bool), jnp.signedinteger)
        if is_abs or (takes_one and name in _REARRANGING):
            absolute.update(equation.outvars)
    return False


def calls_python(jaxpr: Any) -> bool:
    return any(
        re.search("callback|debug_print", equation.primitive.name) or any(map(calls_python, _inner(equation)))
        for equation in jaxpr.eqns
    )


def _inner(equation: Any) -> list[Any]:
    """The bodies of a call, a loop or a branch. JAX 0.7 exports no function for this."""
    values = [value for param in equation.params.values() for value in (param if isinstance(param, tuple) else [param])]
    return [value for value in values if hasattr(value, "eqns")]
