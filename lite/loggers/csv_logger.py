"""Metrics as a table that pandas and spreadsheets open."""

import csv
import io
import os
import re
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from lite.errors import check_count
from lite.loggers.base import FolderLogger, replace_file

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|tember|ober|ember)?"
_NUMBER_OR_DATE = re.compile(rf"(?=.*\d)([\d .,:/+%$€£()-]|(?<=\d)e|{_MONTH}|(?<=[\d ])[ap]m$)+", re.IGNORECASE)
_FLUSH_SECONDS = 2.0


class CSVLogger(FolderLogger):
    """Writes `metrics.csv`: a row per call, and a column per name. New names may appear at any time."""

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
        self._flushed = time.monotonic()

    @property
    def _path(self) -> Path:
        return Path(self.log_dir, "metrics.csv")

    def _write(self, values: dict[str, Any], step: int) -> None:
        cells = {_column(name): _as_text(it) if isinstance(it, str) else it for name, it in values.items()}
        self._buffer.append({"step": step} | cells)
        if len(self._buffer) >= self._flush_every or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.save()

    def save(self) -> None:
        if not self._buffer:
            return
        if self._header is None or any(row.keys() - self._header for row in self._buffer):
            self._rewrite(self._read() + self._buffer)
        else:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._header).writerows(self._buffer)
            self._rows += len(self._buffer)
        self._buffer, self._flushed = [], time.monotonic()

    def finalize(self, status: str) -> None:
        self.save()
        self._header = None

    def _extent(self) -> dict[str, int]:
        return {self._path.name: len(self._read()) if self._header is None else self._rows}

    def _supersede(self, names: Collection[str], step: int, kept: dict[str, int]) -> None:
        self.save()
        rows, first, columns = self._read(), kept.get(self._path.name, 0), set(map(_column, names))
        tail = [
            {key: cell for key, cell in row.items() if key not in columns or float(row["step"]) < step}
            for row in rows[first:]
        ]
        if tail != rows[first:]:
            self._rewrite(rows[:first] + [row for row in tail if len(row) > 1])

    def _read(self) -> list[dict[str, Any]]:
        raw = self._path.read_bytes() if self._path.exists() else b""
        whole_lines = raw[: raw.rfind(b"\n") + 1].decode("utf-8-sig")  # a kill may have torn the last one
        rows = csv.DictReader(io.StringIO(whole_lines, newline=""))
        return [{key: cell for key, cell in row.items() if cell} for row in rows]

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._header, self._rows = _columns(rows), len(rows)
        text = io.StringIO(newline="")
        writer = csv.DictWriter(text, self._header)
        writer.writeheader()
        writer.writerows(rows)
        # Without the byte-order mark, Excel garbles names that are not ASCII.
        replace_file(self._path, text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig"))


def _columns(rows: Iterable[dict[str, Any]]) -> list[str]:
    return list({"step": None} | {name: None for row in rows for name in row})


def _column(name: str) -> str:
    return "step (logged)" if name == "step" else _as_text(name)


def _as_text(text: str) -> str:
    """A spreadsheet runs a cell that looks like a formula, and converts one that looks like a number or a date."""
    converted = text.lstrip(" ").startswith(_FORMULA_STARTS) or text.upper() in ("TRUE", "FALSE")
    return f"'{text}" if converted or _NUMBER_OR_DATE.fullmatch(text) else text
