"""Finds the header among a file's rows, which come as text and indexed by line."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

import pandas as pd
from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.data.tables import Table, is_blank, name_key
from lightning_imbalance.errors import DataError, some_of

_MAX_TITLE_ROWS = 20
_NUMBER = r"\s*[-+]?\d+(\.\d+)?\s*"


def under_header(rows: pd.DataFrame, path: Path, names: Collection[str], header: bool | None) -> Table:
    """Name the columns by the header, or by their positions, and keep the rows below it."""
    if rows.empty:
        raise DataError(f"{path} holds no rows.")
    line = None if header is False else find_header(rows, names)
    if line is None and (header or (header is None and _heads_numbers(rows))):
        line = rows.index[0]
    titles = [""] * rows.shape[1] if line is None else rows.loc[line].str.strip().tolist()
    if line is not None:
        if above := rows.index.get_loc(line):
            rank_zero_info(f"{path}: skipped {above} row(s) above the header on line {line}.")
        rows = rows.iloc[above + 1 :]
    if repeated := [name for name, count in Counter(map(name_key, titles)).items() if name and count > 1]:
        raise DataError(f"{path} has more than one column named {some_of(repeated)}. Rename one of them.")
    # Spreadsheets add columns with neither name nor content.
    kept = {
        column: title or str(column) for column, title in enumerate(titles) if title or not is_blank(rows[column]).all()
    }
    return Table(str(path), rows[list(kept)].rename(columns=kept), line)


def find_header(rows: pd.DataFrame, names: Collection[str]) -> int | None:
    """Give the line of the first row with a known name that no later row repeats, as it would a label."""
    first, keys = rows.head(_MAX_TITLE_ROWS).to_numpy().tolist(), set(map(name_key, names))
    filled = [sum(bool(cell.strip()) for cell in row) for row in first]
    for position, row in enumerate(first):
        known = [column for column, cell in enumerate(row) if name_key(cell) in keys]
        is_title = filled[position] == 1 < max(filled)
        follows_data = position and filled[position] <= filled[position - 1] and len(known) < 2
        if not known or is_title or follows_data:
            continue
        repeats = pd.concat([rows[column].iloc[position + 1 :] == row[column] for column in known], axis=1)
        if not repeats.any().all():
            return rows.index[position]
        if len(known) > 1 and repeats.all(axis=1).any():
            raise DataError(f"The header on line {rows.index[position]} stands again among the rows. Remove that.")
    return None


def _heads_numbers(rows: pd.DataFrame) -> bool:
    """Tell whether the first row has no number, and a word above a column of them."""
    is_number = rows.head(1000).apply(lambda column: column.str.fullmatch(_NUMBER))
    above_numbers = is_number.iloc[1:].all() & ~is_blank(rows.iloc[0])
    return len(rows) > 2 and not is_number.iloc[0].any() and bool(above_numbers.any())
