"""Splits CSV and TSV text into rows."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from pathlib import Path

from lightning_imbalance.data.limits import MAX_LINE, split_lines
from lightning_imbalance.errors import DataError

Rows = dict[int, list[str]]
"""The cells of each row, by the line on which it starts."""

_SAMPLE = 200
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def delimited_rows(text: str, path: Path, delimiters: str) -> Rows:
    """Split text at whichever of ``delimiters`` gives rows of one width. If none does, it has a single column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = split_lines(text, path)
    delimiter = max(delimiters, key=lambda candidate: _regularity(lines, candidate))
    if not _regularity(lines, delimiter):
        if path.suffix.lower() != ".csv":
            return {number: [line] for number, line in enumerate(lines, 1)}
        delimiter = ","
    if delimiter == "\t" and not _has_quoted_breaks(lines):
        # Many tab-separated files know no quoting, and a stray quote in one must not swallow the lines after it.
        cells = (_tab_cells(line) if '"' in line else line.split("\t") for line in lines)
        return dict(enumerate(cells, 1))
    rows: Rows = {}
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    start = 1
    try:
        for row in reader:
            rows[start], start = row, reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {start}: {error}. Put a cell that holds quotes within quotes, and double those inside it."
        ) from None
    return rows


def _regularity(lines: list[str], delimiter: str) -> float:
    """Find the share of the first rows that have the commonest width, if most rows have two cells or more."""
    sample = (line + "\n" for line in lines if line.strip())
    quoting = csv.QUOTE_NONE if delimiter == "\t" and not _has_quoted_breaks(lines[:_SAMPLE]) else csv.QUOTE_MINIMAL
    try:
        widths = [len(row) for row in islice(csv.reader(sample, delimiter=delimiter, quoting=quoting), _SAMPLE)]  # type: ignore[arg-type]
    except csv.Error:
        return 0.0
    wide = Counter(width for width in widths if width > 1)
    return max(wide.values()) / len(widths) if 2 * wide.total() > len(widths) else 0.0


def _has_quoted_breaks(lines: list[str]) -> bool:
    """Tell whether a quoted cell of a tab-separated file runs over a line break."""
    for index, line in enumerate(lines):
        last = line.rpartition("\t")[2]
        if last.startswith('"') and '"' not in last[1:].replace('""', ""):
            # A stray quote leaves its own line and the next whole, so both have the usual number of tabs.
            usual = Counter(other.count("\t") for other in lines[:_SAMPLE] if "\t" in other).most_common(1)
            after = next((other for other in islice(lines, index + 1, None) if other), None)
            if after is not None and usual and min(line.count("\t"), after.count("\t")) < usual[0][0]:
                return True
    return False


def _tab_cells(line: str) -> list[str]:
    cells = re.findall(r'(?:^|\t)("(?:[^"]|"")*"(?=\t|$)|[^\t]*)', line)
    return [match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell for cell in cells]
