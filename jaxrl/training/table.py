"""An evaluation as a table: a row for each figure, and a column for all agents and for each group or side."""

from jaxrl.rollout.summary import Metrics
from jaxrl.training.display import figure


def evaluation_table(result: Metrics) -> str:
    prefixes = ["", *(key[: key.rindex("/") + 1] for key in result if key.endswith(("/lives", "/matches")))]
    cells: dict[str, dict[str, str]] = {}
    for key, value in result.items():
        if key.endswith("_stderr") and key.removesuffix("_stderr") in result:
            continue
        prefix, error = max((own for own in prefixes if key.startswith(own)), key=len), result.get(f"{key}_stderr")
        text = figure(value) + ("" if error is None else f" ± {figure(float(f'{error:.2g}'))}")
        cells.setdefault(key.removeprefix(prefix), {})[prefix] = text
    rows = [[name, *(own.get(prefix, "") for prefix in prefixes)] for name, own in cells.items() if name != "capped"]
    if len(prefixes) > 1:
        rows.insert(0, ["", *(prefix[:-1] or "all" for prefix in prefixes)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append("(mean ± standard error)")
    if result["capped"]:
        lines.append(f"{result['capped']} of them were cut short at the cap, which env.max_episode_ticks sets.")
    return "\n".join(lines)
