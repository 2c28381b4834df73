"""Metrics as a table that pandas and spreadsheets open."""

import csv
import io
import math
import os
import re
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from lite.errors import check_count
from lite.loggers.base import FolderLogger, replace_file

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|tember|ober|ember)?"
_DIGIT_OR_SIGN = r"[\d .,:/+%$€£()-]"
_EXPONENT = r"(?<=\d)e"
_AM_OR_PM = r"(?<=[\d ])[ap]m$"
# At least one digit, and nothing but these parts.
_NUMBER_OR_DATE = re.compile(rf"(?=.*\d)({_DIGIT_OR_SIGN}|{_EXPONENT}|{_MONTH}|{_AM_OR_PM})+", re.IGNORECASE)
_FLUSH_SECONDS = 2.0


class ForeignTable(Exception):
    """The file is not a table as Lite writes them. The text says why."""


@dataclass
class Table:
    """A log's content."""

    columns: list[str] = field(default_factory=list)
    #: The cells that are not empty, by their columns.
    rows: list[dict[str, str]] = field(default_factory=list)
    #: The start of a last line, where a kill cut off the rest.
    torn_line: str = ""


class CSVLogger(FolderLogger):
    """Writes `metrics.csv`: a row per call, and a column per name. New names may appear at any time.

    A file there that it cannot read as its own is left alone, and the log goes on in `metrics-1.csv`.

    Args:
        root_dir: A local folder. The file goes to `root_dir/name/version_N`.
        name: The experiment's folder. None or "" leaves that level out.
        version: The run's number, or the name of its folder. None takes the next free number.
        prefix: Put before each metric's name, with a "-".
        flush_logs_every_n_steps: Rows are written after this many calls, or with the first call after 2 seconds.
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(root_dir, name, version, prefix)
        check_count("flush_logs_every_n_steps", flush_logs_every_n_steps)
        self._flush_every = flush_logs_every_n_steps
        self._buffer: list[dict[str, Any]] = []
        self._header: list[str] | None = None  # None until the file has been read
        self._rows = 0
        #: The file's size and time after the last write, which show whether someone else has changed it since.
        self._stamp: tuple[int, int] | None = None
        #: Files that are not this logger's to change.
        self._foreign: set[Path] = set()
        self._flushed = time.monotonic()

    @property
    def _path(self) -> Path:
        path = Path(self.log_dir, "metrics.csv")
        number = 0
        while path in self._foreign:
            number += 1
            path = path.with_name(f"metrics-{number}.csv")
        return path

    def _write(self, values: dict[str, Any], step: int) -> None:
        row: dict[str, Any] = {"step": step}
        for name, value in values.items():
            row[_column(name)] = _as_text(value) if isinstance(value, str) else value
        self._buffer.append(row)
        if len(self._buffer) >= self._flush_every or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.save()

    def save(self) -> None:
        """Write the buffered rows. A new column means writing the whole file again."""
        if not self._buffer:
            return
        if self._header is None or self._was_edited() or any(row.keys() - self._header for row in self._buffer):
            table = self._read()
            self._rewrite(table, table.rows + self._buffer)
        else:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._header).writerows(self._buffer)
            self._rows += len(self._buffer)
            self._stamp = _stamp_of(self._path)
        self._buffer = []
        self._flushed = time.monotonic()

    def finalize(self, status: str) -> None:
        """Write the buffered rows. The logger can be used again afterwards.

        Args:
            status: "success" or "failed". It is not recorded.
        """
        self.save()
        self._header = None

    def _was_edited(self) -> bool:
        return _stamp_of(self._path) != self._stamp

    def _extent(self) -> dict[str, int]:
        rows = len(self._read().rows) if self._header is None or self._was_edited() else self._rows
        return {self._path.name: rows}

    def _supersede(self, names: Collection[str], step: int, kept: dict[str, int]) -> None:
        self.save()
        table = self._read()
        checkpointed = kept.get(self._path.name, 0)
        superseded = {_column(name) for name in names}
        rows = table.rows[:checkpointed]
        for row in table.rows[checkpointed:]:
            if "step" not in row or float(row["step"]) < step or superseded.isdisjoint(row):
                rows.append(row)
                continue
            rest = {column: cell for column, cell in row.items() if column not in superseded}
            if len(rest) > 1:  # more than the step
                rows.append(rest)
        if rows != table.rows:
            self._rewrite(table, rows)

    def _read(self) -> Table:
        """The log so far. This may move `_path` on to another file."""
        while self._path.exists():
            path = self._path
            try:
                return _parse_table(path.read_bytes())
            except ForeignTable as cause:
                self._foreign.add(path)
                self._header = None
                _say(f"{path} is left as it is, because {cause}. The log goes on in {self._path.name}.")
        return Table()

    def _rewrite(self, earlier: Table, rows: list[dict[str, Any]]) -> None:
        if earlier.torn_line:
            aside = self._path.with_suffix(".torn.txt")
            with aside.open("a", encoding="utf-8", newline="") as file:
                file.write(f"{earlier.torn_line}\n")
            _say(f"the last line of {self._path} lacks cells, as after a kill. It has been moved to {aside.name}.")
        # The file's columns, or the step, and then new names in the order of their first use.
        self._header = list(dict.fromkeys(chain(earlier.columns, ["step"], *rows)))
        self._rows = len(rows)
        text = io.StringIO(newline="")
        writer = csv.DictWriter(text, self._header)
        writer.writeheader()
        writer.writerows(rows)
        # Without the byte-order mark, Excel garbles names that are not ASCII.
        encoding = "utf-8" if text.getvalue().isascii() else "utf-8-sig"
        replace_file(self._path, text.getvalue().encode(encoding))
        self._stamp = _stamp_of(self._path)


def _stamp_of(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def _say(message: str) -> None:
    print(f"Lite: {message}", file=sys.stderr, flush=True)


def _column(name: str) -> str:
    return "step (logged)" if name == "step" else _as_text(name)


def _as_text(text: str) -> str:
    """A spreadsheet runs a cell that looks like a formula, and converts one that looks like a number or a date."""
    is_formula = text.lstrip(" ").startswith(_FORMULA_STARTS)
    is_converted = text.upper() in ("TRUE", "FALSE") or _NUMBER_OR_DATE.fullmatch(text)
    return f"'{text}" if is_formula or is_converted else text


# Reading the file back. People edit such files, and one that is not understood must not be rewritten.


def _parse_table(raw: bytes) -> Table:
    """Takes UTF-8 with commas, any line ends, and a header with a `step` column. Nothing is guessed."""
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ForeignTable(f"byte {error.start} is not UTF-8") from None
    records = _records(text)
    if not records:
        return Table()
    (_, columns), *body = records
    _check_header(columns)
    table = Table(columns)
    if body and not text.endswith(("\r", "\n")) and len(body[-1][1]) < len(columns):
        first_line, _ = body.pop()
        table.torn_line = "".join(io.StringIO(text, newline="").readlines()[first_line - 1 :])
    for line, cells in body:
        if len(cells) > len(columns):
            raise ForeignTable(f"line {line} has {len(cells)} cells, and the header has {len(columns)}")
        row = {column: cell for column, cell in zip(columns, cells, strict=False) if cell}
        if "step" in row and not _is_number(row["step"]):
            raise ForeignTable(f"line {line} has {row['step']!r:.40} for its step")
        table.rows.append(row)
    return table


def _records(text: str) -> list[tuple[int, list[str]]]:
    """The cells of each record that is not a blank line, after the number of its first line."""
    reader = csv.reader(io.StringIO(text, newline=""), strict=True)
    records = []
    line = 1
    earlier_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))  # a logged text may be long
    try:
        for cells in reader:
            if cells:
                records.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ForeignTable(f"line {line} is not CSV ({error})") from None
    finally:
        csv.field_size_limit(earlier_limit)
    return records


def _check_header(columns: list[str]) -> None:
    if "step" not in columns:
        raise ForeignTable(f"its first line, {','.join(columns)!r:.60}, has no column `step` between commas")
    if len(columns) > 1 and all(name.startswith(" ") for name in columns[1:]):  # each name would get a second column
        raise ForeignTable("its header has a space after each comma")
    repeated = [name for position, name in enumerate(columns) if name in columns[:position]]
    if repeated:
        raise ForeignTable(f"its header has the column {repeated[0]!r:.40} twice")


def _is_number(cell: str) -> bool:
    try:
        return math.isfinite(float(cell))
    except ValueError:
        return False
