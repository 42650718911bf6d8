"""The numbers in an environment's `info`, under the names that they are logged by."""

from collections.abc import Iterator, Mapping
from typing import Any

MOST_NAMES = 64
TOO_MANY = f"The infos hold numbers under more than {MOST_NAMES} names. Only the first {MOST_NAMES} are logged."
_DEEPEST = 8
_RENAMED = {"is_success": "success_rate"}
# These are messages to a trainer, and say nothing of how well the agents did.
_PROTOCOL = {"action_mask", "team_result", "discount", "terminated", "truncated", "TimeLimit.truncated"}
_PROTOCOL |= {"final_obs", "final_observation", "terminal_observation", "returned_episode", "returned_episode_valid"}


def named_leaves(info: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Nested ones are `outer/inner`."""
    for key, value in info.items() if isinstance(info, Mapping) and depth < _DEEPEST else ():
        if isinstance(value, Mapping):
            yield from named_leaves(value, f"{prefix}{key}/", depth + 1)
        elif key not in _PROTOCOL:
            yield f"{prefix}{_RENAMED.get(key, key)}", value
