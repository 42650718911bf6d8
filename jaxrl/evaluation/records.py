"""An evaluation's lives and decisions as CSV tables."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path

from jaxrl.envs.infos import with_sums
from jaxrl.errors import ConfigError
from jaxrl.evaluation.sample import INFO, STAT, CsvRow, LifeKey, Sample, joined, stat_names
from jaxrl.rollout.summary import with_stats
from jaxrl.storage.files import check_output_path, write_atomically

LIFE_COLUMNS = ("episode", "life", "agent", "group", "return", "length", "ending")
DECISION_COLUMNS = ("episode", "life", "agent", "group", "decision", "tick", "reward")
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# What a spreadsheet shows as it was written: a small whole number, a path, or a word other than a date or TRUE.
_SAFE = re.compile(rf"(?is)0|[1-9]\d{{0,10}}|(?!(true|false|({_MONTHS})[a-z]*\W*\d.*)$)([^\W\d]|/).*|")


def life_rows(sample: Sample) -> dict[LifeKey, CsvRow]:
    """In order of episode and birth. A JAX world's stats are those of the life's episode."""
    infos = dict(zip((life for life, _ in sample.infos), with_sums([info for _, info in sample.infos]), strict=True))
    episodes, rows = joined(sample.episodes), {}
    names = stat_names(episodes)
    stats = {number: {n: episodes[STAT + n][row] for n in names} for row, number in enumerate(episodes["episode"])}
    for group in sample.lives:
        columns = sample.of(group)
        for row in (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)):
            life = LifeKey(row["episode"], row["born"], group, row["slot"])
            info, ending = infos.get(life), "cut" if row["truncated"] else "ended"
            agent = info.agent if info else life.slot
            cells = (life.episode, None, agent, group, row["life_return"], int(row["life_length"]), ending)
            fixed = dict(zip(LIFE_COLUMNS, cells, strict=True))
            rows[life] = with_stats(
                fixed, stats.get(life.episode, {}) | ({**info.numbers, **info.texts} if info else {})
            )
    return {life: rows[life] | {"life": number} for number, life in enumerate(sorted(rows))}


def decision_rows(sample: Sample) -> Iterator[CsvRow]:
    """An info is that of the step that followed the decision, or the latest of several."""
    steps = {life: info.steps for life, info in sample.infos}
    for life, row in life_rows(sample).items():
        labels = {key: row[key] for key in DECISION_COLUMNS if key in LIFE_COLUMNS}
        infos = chain(steps.get(life, ()), repeat({}))
        for number, (cells, info) in enumerate(zip(sample.decisions.get(life, ()), infos, strict=False)):
            yield labels | {"decision": number} | cells | {INFO + name: entry for name, entry in info.items()}


def table_paths(*outputs: str | os.PathLike[str] | None) -> list[Path | None]:
    """Absolute, since an environment may change the working directory."""
    records, decisions = (None if one is None else check_output_path(one, [".csv"]).absolute() for one in outputs)
    if records and records == decisions:
        raise ConfigError("The lives and the decisions need a file each.")
    return [records, decisions]


def write_tables(paths: list[Path | None], samples: list[tuple[dict[str, str], Sample]]) -> None:
    """Each sample comes with the cells that label its rows."""
    records, decisions = paths
    if records:
        rows = (labels | row for labels, sample in samples for row in life_rows(sample).values())
        write_table(records, rows, [*samples[0][0], *LIFE_COLUMNS])
    if decisions:
        rows = (labels | row for labels, sample in samples for row in decision_rows(sample))
        write_table(decisions, rows, [*samples[0][0], *DECISION_COLUMNS])


def write_table(path: Path, rows: Iterable[CsvRow], columns: Iterable[str]) -> None:
    """With a byte order mark, without which Excel misreads all but ASCII."""
    rows, file = list(rows), io.StringIO()
    names = list(dict.fromkeys([*columns, *(key for row in rows for key in row)]))
    csv.writer(file).writerows(map(as_text, cells) for cells in [names, *(map(row.get, names) for row in rows)])
    write_atomically(path, file.getvalue().encode("utf-8-sig", errors="backslashreplace"))


def as_text(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from reading text as a number, a date or a formula."""
    return f"'{cell}" if isinstance(cell, str) and not _SAFE.fullmatch(cell) else cell
