"""Excel's workbooks."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pandas as pd
from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.data.limits import MAX_SHEET_CELLS, check_unpacked_size
from lightning_imbalance.data.readers.header import find_header, under_header
from lightning_imbalance.data.tables import Table, cell_text
from lightning_imbalance.errors import DataError, some_of


def read_excel(path: Path, names: Collection[str], header: bool | None, sheet: str | None) -> Table:
    """Read the named sheet, or the only one that can be meant."""
    from openpyxl import load_workbook  # slow to import

    try:
        check_unpacked_size(path, "Save it as CSV.")
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            sheets = {own.title: rows for own in book.worksheets if len(rows := _filled_rows(own, path))}
    except DataError:
        raise
    except (OSError, ValueError, KeyError, SyntaxError, BadZipFile) as error:
        raise DataError(f"{path} is not a readable xlsx file: {error}") from None
    with_header = [title for title, rows in sheets.items() if find_header(rows, names)]
    candidates = with_header or list(sheets) if sheet is None else [title for title in sheets if title == sheet]
    if len(candidates) != 1:
        raise DataError(f"{path} has data in the sheets {some_of(sheets) or 'none'}. Name one with --data.sheet.")
    if left := [f"{title} ({len(rows):,} rows)" for title, rows in sheets.items() if title != candidates[0]]:
        rank_zero_info(f"{path}: reads the sheet {candidates[0]!r} (--data.sheet), and leaves {some_of(left)}.")
    return under_header(sheets[candidates[0]], path, names, header)


def _filled_rows(sheet: Any, path: Path) -> pd.DataFrame:
    """pandas would make a cell for every place up to a stray one in the far corner."""
    sheet.reset_dimensions()  # the size that a file states may be wrong
    rows, width = {}, 0
    for line, cells in enumerate(sheet.rows, 1):
        if any(row := ["" if cell.data_type == "e" else cell_text(cell.value) for cell in cells]):
            rows[line], width = row, max(width, len(row))
            if width * len(rows) > MAX_SHEET_CELLS:
                raise DataError(f"{path}: the sheet {sheet.title!r} spans over {MAX_SHEET_CELLS:,} cells.")
    return pd.DataFrame([row + [""] * (width - len(row)) for row in rows.values()], index=list(rows), dtype="string")
