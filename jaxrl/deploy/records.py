"""An evaluation as tables: a row for each life, and a row for each decision."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.deploy.sample import STAT, Life, Sample, joined, stat_names
from jaxrl.rollout.summary import with_stats
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.slots.spaces import split
from jaxrl.slots.spec import GroupSpec
from jaxrl.storage.whole_files import write_whole

Row = dict[str, Any]
LIFE_COLUMNS = ("episode", "life", "agent", "group", "return", "length", "ending")
DECISION_COLUMNS = ("episode", "life", "agent", "group", "decision", "reward")
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# What a spreadsheet shows as it was written: a small whole number, a path, or a word other than a date or TRUE.
_SAFE = re.compile(rf"(?is)0|[1-9]\d{{0,10}}|(?!(true|false|({_MONTHS})[a-z]*\W*\d.*)$)([^\W\d]|/).*|")


def life_rows(sample: Sample) -> dict[Life, Row]:
    """In order of episode and birth. A JAX world's stats are those of the life's episode."""
    infos, episodes, rows = dict(sample.infos), joined(sample.episodes), {}
    names = stat_names(episodes)
    stats = {number: {n: episodes[STAT + n][row] for n in names} for row, number in enumerate(episodes["episode"])}
    for group in sample.lives:
        columns = sample.of(group)
        for row in (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)):
            life = Life(row["episode"], row["born"], group, row["slot"])
            info, ending = infos.get(life), "cut" if row["truncated"] else "ended"
            agent = info.agent if info else life.slot
            cells = (life.episode, None, agent, group, row["life_return"], int(row["life_length"]), ending)
            own = dict(zip(LIFE_COLUMNS, cells, strict=True))
            rows[life] = with_stats(own, stats.get(life.episode, {}) | (info.numbers if info else {}))
    return {life: rows[life] | {"life": number} for number, life in enumerate(sorted(rows))}


def decision_rows(sample: Sample) -> Iterator[Row]:
    for life, row in life_rows(sample).items():
        whose = {key: row[key] for key in DECISION_COLUMNS if key in LIFE_COLUMNS}
        yield from (whose | {"decision": number} | own for number, own in enumerate(sample.decisions.get(life, ())))


def note_decisions(
    sample: Sample, spec: GroupSpec, trajectory: Trajectory, counted: np.ndarray, episodes: np.ndarray, born: np.ndarray
) -> None:
    """Of one group in one rollout. A decision's reward is all that its life earns until the next, its team's too."""
    group, team_reward = jax.device_get((trajectory.groups[spec.name], trajectory.world.team_reward))
    parts = {name: group.decision.obs[name] for name in spec.actor_inputs}
    parts |= split(spec.action_space, jax.device_get(spec.actions.for_env(group.decision.choice.action)), "action")
    parts["mask"] = group.decision.mask.astype(int)
    for place in zip(*np.nonzero(counted), strict=True):
        time, world, slot = place
        rows = sample.decisions.setdefault(Life(episodes[time, world], born[place], spec.name, slot), [])
        if group.presence.acting[place]:
            rows.append({"reward": np.float32(0)} | _cells({name: part[place] for name, part in parts.items()}))
        if rows:
            rows[-1]["reward"] += group.outcome.reward[place] + team_reward[time, world, group.presence.team[place]]


def write_table(path: Path, rows: Iterable[Row], columns: Iterable[str]) -> None:
    """With a byte order mark, without which Excel misreads all but ASCII."""
    rows, file = list(rows), io.StringIO()
    names = list(dict.fromkeys([*columns, *(key for row in rows for key in row)]))
    csv.writer(file).writerows(map(as_text, cells) for cells in [names, *(map(row.get, names) for row in rows)])
    write_whole(path, file.getvalue().encode("utf-8-sig", errors="backslashreplace"))


def as_text(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from reading text as a number, a date or a formula."""
    return f"'{cell}" if isinstance(cell, str) and not _SAFE.fullmatch(cell) else cell


def _cells(parts: Mapping[str, np.ndarray]) -> Row:
    return {
        f"{name}[{index}]" if part.ndim else name: value
        for name, part in parts.items()
        for index, value in enumerate(part.ravel())
    }
