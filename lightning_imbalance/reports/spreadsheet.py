"""CSV files that a spreadsheet opens safely."""

import re
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import TextIO

import pandas as pd

from lightning_imbalance.atomic import drafted

_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def as_plain_text(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula, or that looks so guarded already.

    Example:
        >>> [as_plain_text(cell) for cell in ("=1+1", "-1", "plain")]
        ["'=1+1", '-1', 'plain']
    """
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def as_written(cell: str) -> str:
    """Undo :func:`as_plain_text`."""
    return cell[1:] if cell.startswith("'") and as_plain_text(cell[1:]) == cell else cell


def read_csv(path: Path, text_columns: Iterable[str], usecols: list[str] | None = None) -> pd.DataFrame:
    """Read a table that :func:`write_csv` wrote. Text is never missing, even if it is empty or says "NA"."""
    converters = dict.fromkeys(text_columns, as_written)
    missing = {name: [""] for name in pd.read_csv(path, nrows=0) if name not in converters}
    table = pd.read_csv(path, converters=converters, usecols=usecols, keep_default_na=False, na_values=missing)
    return table.rename(columns=as_written)


def write_csv(table: pd.DataFrame, target: Path | TextIO, header: bool = True) -> None:
    """Write a table as UTF-8, with its text kept as text."""
    texts = {name: table[name].map(as_plain_text) for name in table.select_dtypes(exclude="number")}
    with drafted(target) if isinstance(target, Path) else nullcontext(target) as draft:
        table.assign(**texts).rename(columns=as_plain_text).to_csv(
            draft, header=header, index=False, float_format="%.7g"
        )
