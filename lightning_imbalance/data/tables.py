"""Reads a table in any supported format, with every cell as text."""

import math
from collections import Counter
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pandas as pd
from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.data.delimited import Rows, delimited_rows
from lightning_imbalance.data.files import json_records, read_text
from lightning_imbalance.data.limits import MAX_SHEET_CELLS, check_unpacked_size
from lightning_imbalance.errors import DataError, some_of

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_TITLE_ROWS = 20


@dataclass
class Table:
    """Cells by column name, indexed by line. The columns of a file without a header are named "0", "1" and so on."""

    source: str
    cells: pd.DataFrame
    has_header: bool = True

    def find(self, name: str) -> str | None:
        """Find a column, whatever its case."""
        if name in self.cells.columns:
            return name
        return next((column for column in self.cells.columns if name_key(column) == name_key(name)), None)

    def require(self, name: str) -> str:
        """Find a column, or list those there are."""
        if (column := self.find(name)) is None:
            raise DataError(f"{self.source} has no column {name!r}. Its columns are {some_of(self.cells.columns, 20)}.")
        return column

    def ids(self) -> pd.Series:
        """Give each row's id: that of a column ``id``, or else the file's name and the line."""
        if (column := self.find("id")) is not None:
            return self.text(column)
        return f"{Path(self.source).name}:" + self.cells.index.to_series().astype(str)

    def text(self, column: str) -> pd.Series:
        """Give a column as text, with "" for an empty cell."""
        values = self.cells[column]
        if not isinstance(values.dtype, pd.StringDtype):
            values = values.astype(object).map(lambda value: self._as_text(value, column)).astype("string")
        return values.fillna("")

    def _as_text(self, value: Any, column: str) -> str:
        if isinstance(value, str):
            return value
        if pd.api.types.is_list_like(value):
            raise DataError(
                f"{self.source}: column {column!r} holds lists or objects, where each row needs a single value."
            )
        return cell_text(value)


def name_key(name: str) -> str:
    """Reduce a column's name to what matters when looking for it."""
    return name.strip().casefold().replace(" ", "_")


def cell_text(value: Any) -> str:
    """Write a typed cell as a person would: 1.0 as "1", and a missing value as ""."""
    if pd.isna(value):
        return ""
    return str(int(value)) if isinstance(value, float) and math.isfinite(value) and value.is_integer() else str(value)


def read_table(
    path: Path, names: Collection[str], encoding: str = "utf-8", header: bool | None = None, delimiters: str = "\t;,|"
) -> Table:
    """Read CSV, TSV, JSON Lines, Parquet or xlsx.

    Args:
        path: The file. One with an unknown suffix is delimited text.
        names: Column names by which a header is recognised.
        encoding: That of a text file.
        header: Whether there is a header, if it cannot be recognised.
        delimiters: Those to try, best first.
    """
    suffix = path.suffix.lower()
    if path.is_dir():
        raise DataError(f"{path} is a folder, but a table was expected.")
    if suffix in JSON_SUFFIXES:
        records = dict(json_records(path, encoding))
        table = Table(str(path), pd.DataFrame(list(records.values()), index=list(records), dtype=object))
    elif suffix in (".parquet", ".xlsx"):
        table = _read_binary(path, names, header)
    else:
        table = _from_rows(delimited_rows(read_text(path, encoding), path, delimiters), path, names, header)
    if table.cells.empty:
        raise DataError(f"{path} holds no rows.")
    return table


def _read_binary(path: Path, names: Collection[str], header: bool | None) -> Table:
    try:
        if path.suffix.lower() == ".parquet":
            cells = pd.read_parquet(path, dtype_backend="numpy_nullable").rename(columns=str)
            return Table(str(path), cells.set_axis(range(1, len(cells) + 1)))
        found = _read_sheets(path)
    except DataError:
        raise
    except (OSError, ValueError, KeyError, SyntaxError, BadZipFile) as error:
        raise DataError(f"{path} is not a readable {path.suffix[1:]} file: {error}") from None
    filled = {name: rows for name, rows in found.items() if rows}
    with_header = [rows for rows in filled.values() if _find_header(rows, {name_key(name) for name in names})]
    if len(candidates := with_header or list(filled.values())) != 1:
        raise DataError(f"{path} must have one sheet with the data, but has {some_of(filled) or 'none'}.")
    return _from_rows(candidates[0], path, names, header)


def _read_sheets(path: Path) -> dict[str, Rows]:
    """Keep only the filled rows. pandas would make a cell for every place up to a stray one in the far corner."""
    from openpyxl import load_workbook  # slow to import

    check_unpacked_size(path, "Save it as CSV.")
    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        return {sheet.title: _filled_rows(sheet, path) for sheet in book.worksheets}


def _filled_rows(sheet: Any, path: Path) -> Rows:
    sheet.reset_dimensions()  # the size that a file states may be wrong
    rows: Rows = {}
    width = 0
    for line, cells in enumerate(sheet.rows, 1):
        if any(row := ["" if cell.data_type == "e" else cell_text(cell.value) for cell in cells]):
            rows[line], width = row, max(width, len(row))
            if width * len(rows) > MAX_SHEET_CELLS:
                raise DataError(f"{path}: the sheet {sheet.title!r} spans over {MAX_SHEET_CELLS:,} cells.")
    return {line: row + [""] * (width - len(row)) for line, row in rows.items()}


def _from_rows(rows: Rows, path: Path, names: Collection[str], header: bool | None) -> Table:
    rows = {line: row for line, row in rows.items() if "".join(row).strip()}
    if not rows:
        raise DataError(f"{path} holds no rows.")
    header_line = None if header is False else _find_header(rows, {name_key(name) for name in names})
    if header and header_line is None:
        header_line = next(iter(rows))
    if header_line is None:
        width = Counter(map(len, rows.values())).most_common(1)[0][0]
        columns = [str(index) for index in range(width)]
    else:
        columns = [cell.strip() for cell in rows[header_line]]
        if title := [line for line in rows if line < header_line]:
            rank_zero_info(f"{path}: skipped {len(title)} row(s) above the header on line {header_line}.")
        rows = {line: row for line, row in rows.items() if line > header_line}
    if repeated := [name for name, count in Counter(map(name_key, columns)).items() if name and count > 1]:
        raise DataError(f"{path} has more than one column named {some_of(repeated)}. Rename one of them.")
    width = len(columns)
    for line, row in rows.items():
        if len(row) != width:
            if "".join(row[width:]).strip():
                raise DataError(
                    f"{path}, line {line}: {len(row)} cells where {width} were expected. "
                    "Put a cell that holds the delimiter within quotes."
                )
            rows[line] = (row + [""] * width)[:width]
    cells = pd.DataFrame(list(rows.values()), index=list(rows), columns=range(width), dtype="string")
    # Spreadsheets add columns with neither name nor content.
    kept = [i for i in range(width) if (header_line and columns[i]) or cells[i].str.strip().ne("").any()]
    return Table(str(path), cells[kept].set_axis([columns[i] or str(i) for i in kept], axis=1), header_line is not None)


def _find_header(rows: Rows, names: set[str]) -> int | None:
    """Find the first row with a known name that no later row repeats, as it would a label."""
    first = list(islice(rows.items(), _MAX_TITLE_ROWS))
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in first]
    for position, (line, row) in enumerate(first):
        known = [index for index, cell in enumerate(row) if name_key(cell) in names]
        is_title = filled[position] == 1 < max(filled)
        follows_data = position and filled[position] <= filled[position - 1] and len(known) < 2
        if not known or is_title or follows_data:
            continue
        later = [other for number, other in rows.items() if number > line]
        if any(all(other[index : index + 1] != [row[index]] for other in later) for index in known):
            return line
        if row in later and len(known) > 1:
            raise DataError(f"The header on line {line} stands again among the rows. Remove the repeat.")
    return None
