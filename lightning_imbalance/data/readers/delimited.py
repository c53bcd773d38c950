"""CSV and TSV. pandas parses them; this chooses the delimiter, keeps the line numbers, and catches stray quotes."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_imbalance.data.files import format_of
from lightning_imbalance.data.limits import MAX_LINE, check_line_lengths, split_lines
from lightning_imbalance.data.readers.header import under_header
from lightning_imbalance.data.tables import Table, is_blank, name_key
from lightning_imbalance.errors import DataError

_SAMPLE, _HEAD = 200, 1_000_000  # the lines, and at most the characters, that show a file's layout
_QUOTED = r'"((?:[^"]|"")*+)"'
_ADVICE = "Put a cell that holds quotes or the delimiter within quotes, and double the quotes inside it."


def read_delimited(text: str, path: Path, names: Collection[str], header: bool | None, delimiters: str) -> Table:
    """Split text at whichever of ``delimiters`` gives rows of one width. If none does, it has a single column."""
    check_line_lengths(text, path)
    sample = list(islice(io.StringIO(text[:_HEAD]), _SAMPLE))
    widths = {own: _widths(sample, own) for own in delimiters}
    delimiter = max(delimiters, key=lambda own: _regularity(widths[own]))
    if not _regularity(widths[delimiter]) and format_of(path) != ".csv":
        return under_header(_whole_lines(text, path), path, names, header)
    delimiter = delimiter if _regularity(widths[delimiter]) else ","
    rows = _parse(text, path, delimiter, max(widths[delimiter], default=1))
    blank = np.logical_and.reduce([is_blank(rows[column]).to_numpy(bool) for column in rows])
    table = under_header(rows[~blank], path, names, header)
    if table.header_line is None and header is not False and sample and name_key(sample[0]) in map(name_key, names):
        return under_header(_unquoted(_whole_lines(text, path)), path, names, True)  # its commas are the texts' own
    if rows.shape[1] == 1:
        return under_header(_trimmed(rows), path, names, header)
    usual = Counter(widths[delimiter]).most_common(1)[0][0]
    width = usual if table.header_line is None else _widths([_line_at(text, table.header_line)], delimiter)[0]
    for column in reversed(rows.columns[width:]):
        if len(extra := table.cells.index[~is_blank(rows[column][table.cells.index])]):
            raise DataError(f"{path}, line {extra[0]}: {column + 1} cells where {width} were expected. {_ADVICE}")
    table.delimiter = delimiter
    return table


def _parse(text: str, path: Path, delimiter: str, width: int) -> pd.DataFrame:
    # Many tab-separated files know no quoting, and a stray quote in one is part of its text.
    is_quoted = delimiter != "\t" or ('"' in text and not re.search(rf'(?m)(?:^|\t)(?=")(?!{_QUOTED}(?:\t|$))', text))
    rows = _read(text, path, delimiter, width, is_quoted)
    if is_quoted and len(rows) < text.count("\n") + (not text.endswith("\n")):
        breaks = np.sum([rows[column].str.count("\n").to_numpy(int) for column in rows], axis=0)
        rows.index += np.cumsum(breaks) - breaks
        if (swallowed := _swallowed_lines(rows, breaks, split_lines(text, path), delimiter)) and delimiter != "\t":
            raise DataError(f"{path}, lines {swallowed}: two stray quotes make one cell of these rows. {_ADVICE}")
        if swallowed:
            rows, is_quoted = _read(text, path, delimiter, width, False), False
    return rows if is_quoted or '"' not in text else _unquoted(rows)


def _read(text: str, path: Path, delimiter: str, width: int, is_quoted: bool) -> pd.DataFrame:
    try:
        rows = pd.read_csv(
            io.BytesIO((delimiter * (width - 1) + "\n" + text).encode("utf-8", "replace")),  # line 0 sets the width
            sep=delimiter,
            names=range(width),
            dtype="string",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=delimiter != "\t",
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        )
    except pd.errors.ParserError as error:
        if wider := re.search(r"saw (\d+)", str(error)):
            return _read(text, path, delimiter, int(wider[1]), is_quoted)
        opened = [*re.finditer(rf'(?m)(?:^|{re.escape(delimiter)}) *"(?:[^"]|"")*+(?:"|\Z)', text)][-1]
        raise DataError(
            f"{path}, line {text.count('\n', 0, opened.start()) + 1}: a quote is never closed. {_ADVICE}"
        ) from None
    return rows.iloc[1:].fillna("")


def _swallowed_lines(rows: pd.DataFrame, breaks: np.ndarray, lines: list[str], delimiter: str) -> str | None:
    """Find a row of several lines, of which the first and the last would each do as a row with a known label."""
    whole = rows[breaks == 0]
    labels = {column: set(whole[column][whole[column].duplicated()]) - {""} for column in rows}

    def is_row(number: int) -> bool:
        cells = lines[number - 1].split(delimiter)
        return len(cells) == rows.shape[1] and any(cell in labels[column] for column, cell in enumerate(cells))

    spans = zip(rows.index[breaks > 0], (rows.index + breaks)[breaks > 0], strict=True)
    return next((f"{first} to {last}" for first, last in spans if is_row(first) and is_row(last)), None)


def _widths(lines: list[str], delimiter: str) -> list[int]:
    filled = [line for line in lines if line.strip()]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    quoted = [len(row) for row in csv.reader(filled, delimiter=delimiter, skipinitialspace=delimiter != "\t")]
    plain = [line.count(delimiter) + 1 for line in filled]
    return plain if delimiter == "\t" and _regularity(plain) == 1 else quoted


def _regularity(widths: list[int]) -> float:
    """Give the share of the rows that have the commonest width, if most have two cells or more."""
    wide = Counter(width for width in widths if width > 1)
    return max(wide.values()) / len(widths) if 2 * wide.total() > len(widths) else 0.0


def _line_at(text: str, number: int) -> str:
    return text[:_HEAD].split("\n", number)[number - 1]


def _whole_lines(text: str, path: Path) -> pd.DataFrame:
    lines = split_lines(text, path)
    return _trimmed(pd.DataFrame({0: lines}, index=range(1, len(lines) + 1), dtype="string"))


def _trimmed(rows: pd.DataFrame) -> pd.DataFrame:
    """In a single column, a blank line between others is an empty text."""
    filled = rows.index[~is_blank(rows[0])]
    return rows.loc[filled[0] : filled[-1]] if len(filled) else rows[:0]


def _unquoted(rows: pd.DataFrame) -> pd.DataFrame:
    def unquote(cell: str) -> str:
        return match[1].replace('""', '"') if (match := re.fullmatch(_QUOTED, cell)) else cell

    return rows.map(unquote).astype("string")
