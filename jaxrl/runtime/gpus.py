"""Which of a machine's GPUs each of a cluster's processes takes."""

import os
import subprocess
from collections.abc import Sequence

from jaxrl.errors import warn


def visible_gpus() -> list[str]:
    """Names that are equal only for the same card, on whatever machine. JAX is not asked: it would take them all."""
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        cards = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not cards:
        return cards
    return [f"{cards[0]}/{name}" for name in chosen.split(",") if name.strip() not in ("", "-1")]


def own_share(visible: Sequence[Sequence[str]], process: int) -> list[int] | None:
    """Processes that see the same cards split them evenly. `visible` has what each sees; None leaves it to JAX."""
    cards = visible[process]
    sharers = [index for index, theirs in enumerate(visible) if theirs == cards]
    each = len(cards) // len(sharers)
    if cards and (not each or len(cards) % len(sharers)):
        warn(f"{len(sharers)} processes share {len(cards)} GPU(s). Start a number that divides the GPUs'.", set())
    first = sharers.index(process) * each
    return list(range(first, first + each)) or None
