"""Refusing wrappers that learn statistics, such as Gymnasium's `NormalizeObservation` and `NormalizeReward`.

What such a wrapper learns differs from world to world, and no evaluation, resume or export would have it. It is
recognised by what it holds, since a wrapper's name does not say whether its scale is fixed.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from contextlib import closing
from typing import Any

from jaxrl.errors import ContractError, users_code
from jaxrl.slots.plain import is_a

_WRAPPED = ("env", "_env", "aec_env", "gym_env", "venv", "envs", "wrapper")  # where a wrapper keeps what it wraps


def refuse_statistics_in_attributes(env: Any) -> None:
    """For a Python environment."""
    if is_a(env, "AsyncVectorEnv"):  # its worlds are in other processes
        with users_code():
            sample = env.env_fns[0]()
        with closing(sample):
            refuse_statistics_in_attributes(sample)
    attributes = getattr(env, "__dict__", {})
    wrapped = [one for one in _members(attributes.get(key) for key in _WRAPPED) if hasattr(one, "step")]
    others = [one for one in _members(attributes.values()) if hasattr(one, "__dict__") and not hasattr(one, "step")]
    is_frozen = attributes.get("_update_running_mean") is False  # Gymnasium's switch
    if wrapped and not is_frozen and any(are_running_statistics(dir(one)) for one in (env, *others)):
        raise learns_statistics(type(env).__name__)
    for inner in wrapped:
        refuse_statistics_in_attributes(inner)


def _members(values: Iterable[object]) -> list[object]:
    """The values, with each list or dict replaced by what it holds."""
    values = (list(value.values()) if isinstance(value, dict) else value for value in values)
    return [one for value in values for one in (value if isinstance(value, list) else [value])]


def are_running_statistics(names: Collection[str]) -> bool:
    """Whether there is a mean, a spread and a sign that they are updated. A fixed mean and spread do no harm."""
    names = {name.strip("_") for name in names}
    for prefix in (match[1] for name in names if (match := re.fullmatch(r"(.*)means?", name))):
        has_spread = any(prefix + name in names for name in ("var", "vars", "variance", "std", "stds", "m2", "M2"))
        updates = {f"{prefix}count", "count", "n", "update", "push", "alpha", "momentum", "decay"}
        if has_spread and ("running" in prefix or names & updates):
            return True
    return False


def learns_statistics(wrapper: str) -> ContractError:
    return ContractError(
        f"{wrapper} learns statistics as it runs, which an evaluation, a resume or an exported policy would not have. "
        "Leave it out: jaxrl normalises observations and returns by itself, and saves its statistics with the policy."
    )
