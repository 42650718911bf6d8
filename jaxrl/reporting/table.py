"""An evaluation as a table: a row for each figure, and a column for all agents and for each group or side."""

import math
from typing import Any

from jaxrl.errors import printable
from jaxrl.reporting.display import figure
from jaxrl.rollout.summary import Metrics


def evaluation_table(result: Metrics) -> str:
    prefixes = [
        "",
        *dict.fromkeys(key[: key.rindex("/") + 1] for key in result if key.endswith(("/lives", "/matches"))),
    ]
    cells: dict[str, dict[str, str]] = {}
    for key, value in result.items():
        if key.endswith("_stderr") and key.removesuffix("_stderr") in result:
            continue
        prefix, error = (
            max((start for start in prefixes if key.startswith(start)), key=len),
            result.get(f"{key}_stderr"),
        )
        cells.setdefault(key.removeprefix(prefix), {})[prefix] = _with_error(value, error)
    rows = [[name, *(row.get(prefix, "") for prefix in prefixes)] for name, row in cells.items() if name != "capped"]
    if len(prefixes) > 1:
        rows.insert(0, ["", *(prefix[:-1] or "all" for prefix in prefixes)])
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append("(mean ± standard error)")
    if result["capped"]:
        lines.append(f"{result['capped']} of them were cut short at the cap, which env.max_episode_ticks sets.")
    return "\n".join(lines)


def _with_error(value: Any, error: float | None) -> str:
    """To the decimal place of the error's second digit."""
    if not error:
        return figure(value)
    decimals = min(max(1 - math.floor(math.log10(error)), 0), 8)
    return f"{value:,.{decimals}f} ± {error:,.{decimals}f}"
