"""The cells of a table as spreadsheets save them, and the numbers in those."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from zipfile import BadZipFile

from jaxrl.config.yaml_text import decoded
from jaxrl.errors import ConfigError, first_line, import_extra

Rows = list[tuple[int, list[str]]]  # each with its number, as a spreadsheet shows it
_MOST_TITLE_ROWS = 50
_WORDS = {"true": 1.0, "false": 0.0}
_SPACING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is either a thousand or a little over one
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([^\d{mark}]\d*)?") for mark in ".,"}


def read_rows(path: Path, is_header: Callable[[list[str]], bool]) -> Rows:
    """From the header on, without the empty ones. It has none if there is no such header."""
    try:
        for rows in _sheets(path) if path.suffix.lower() == ".xlsx" else _splittings(path):
            numbered = enumerate(([cell.strip() for cell in row] for row in rows), 1)
            if header := next((row for row in islice(numbered, _MOST_TITLE_ROWS) if is_header(row[1])), None):
                return [header, *(row for row in numbered if any(row[1]) and row[1] != header[1])]
    except (csv.Error, BadZipFile, KeyError) as error:
        raise ConfigError(f"{path} is not a table, or is damaged ({first_line(error)}).") from None
    return []


def decimal_mark(cells: Iterable[str]) -> str:
    """That of a table's numbers. It is empty if they do not tell."""
    cells = {_plain(cell) for cell in cells if "," in cell or "." in cell}
    if not any("," in cell for cell in cells):
        return "."
    marks = {_own_mark(cell) for cell in cells} - {""}
    return marks.pop() if len(marks) == 1 else ""


def number(cell: str, mark: str) -> float:
    """Raises a `ValueError` that says what is wrong with it."""
    text = _plain(cell)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _AMBIGUOUS.fullmatch(text) and not mark:
        raise ValueError(f"'{cell}' may be in thousands or have decimals. Save the table without thousands separators")
    other = "." if (_own_mark(text) or mark) == "," else ","
    try:
        return float((text.replace(other, "") if _GROUPED[other].fullmatch(text) else text).replace(",", "."))
    except ValueError:
        raise ValueError(f"'{cell:.40}' is not a number" if cell else "it is empty") from None


def _plain(cell: str) -> str:
    return _SPACING.sub("", cell.removeprefix("'")).replace("\N{MINUS SIGN}", "-")


def _own_mark(text: str) -> str:
    marks = re.findall("[.,]", text)
    if not marks or _AMBIGUOUS.fullmatch(text):
        return ""
    return marks[-1] if marks.count(marks[-1]) == 1 else ".,".replace(marks[-1], "")


def _splittings(path: Path) -> Iterator[Iterable[list[str]]]:
    text = unicodedata.normalize("NFKC", decoded(path.read_bytes())).rstrip("\x1a\0")
    return (csv.reader(io.StringIO(text, newline=""), delimiter=mark, skipinitialspace=True) for mark in ",;\t|")


def _sheets(path: Path) -> Iterator[Iterable[list[str]]]:
    book = import_extra("openpyxl", "openpyxl").load_workbook(io.BytesIO(path.read_bytes()), data_only=True)
    return ((["" if cell is None else str(cell) for cell in row] for row in sheet.values) for sheet in book.worksheets)
