"""Chooses the reader for a table."""

from collections.abc import Collection
from pathlib import Path

from lightning_imbalance.data.files import format_of, read_text
from lightning_imbalance.data.readers.delimited import read_delimited
from lightning_imbalance.data.readers.excel import read_excel
from lightning_imbalance.data.readers.fasttext import is_fasttext, read_fasttext
from lightning_imbalance.data.readers.json_table import JSON_SUFFIXES, read_json
from lightning_imbalance.data.readers.parquet import read_parquet
from lightning_imbalance.data.tables import Table
from lightning_imbalance.errors import DataError


def read_table(
    path: Path,
    names: Collection[str],
    encoding: str = "utf-8",
    header: bool | None = None,
    delimiters: str = "\t;,|",
    sheet: str | None = None,
) -> Table:
    """Read CSV, TSV, JSON, Parquet, xlsx or fastText's lines.

    Args:
        path: The file. One with an unknown suffix is delimited text.
        names: Column names by which a header is recognised.
        encoding: That of a text file.
        header: Whether there is a header, if it cannot be recognised.
        delimiters: Those to try, best first.
        sheet: That of a workbook.
    """
    if path.is_dir():
        raise DataError(f"{path} is a folder, but a table was expected.")
    if (suffix := format_of(path)) in JSON_SUFFIXES:
        table = read_json(path, encoding)
    elif suffix == ".parquet":
        table = read_parquet(path)
    elif suffix == ".xlsx":
        table = read_excel(path, names, header, sheet)
    elif is_fasttext(text := read_text(path, encoding)):
        table = read_fasttext(text, path)
    else:
        table = read_delimited(text, path, names, header, delimiters)
    if table.cells.empty:
        raise DataError(f"{path} holds no rows.")
    return table
