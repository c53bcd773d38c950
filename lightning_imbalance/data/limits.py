"""Limits on the size of what is read. They are far above real use, and stop a wrong file before it fills the memory."""

from pathlib import Path
from zipfile import ZipFile

from lightning_imbalance.errors import DataError

MAX_LINE = 16_000_000  # characters
MAX_UNPACKED_TEXT = 2**31  # characters
MAX_SENTENCE = 100_000  # words
MAX_SHEET_CELLS = 100_000_000
MAX_UNPACKED_GIB = {".npz": 64, ".xlsx": 4}


def split_lines(text: str, path: Path) -> list[str]:
    """Split at line feeds, and refuse a line that is too long."""
    check_line_lengths(text, path)
    return text.split("\n")


def check_line_lengths(text: str, path: Path) -> None:
    """Refuse a line that is too long."""
    start = 0
    while start + MAX_LINE < len(text):
        if (last_break := text.rfind("\n", start, start + MAX_LINE + 1)) < 0:
            length, number = len(text[start:].partition("\n")[0]), text.count("\n", 0, start) + 1
            raise DataError(
                f"{path}, line {number}: {length:,} characters, where the limit is {MAX_LINE:,}. "
                "Is this the right file?"
            )
        start = last_break + 1


def check_unpacked_size(path: Path, advice: str) -> None:
    """Refuse an npz or xlsx file that unpacks to too much. Both are zip archives."""
    with ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist()) / 2**30
    if size > (limit := MAX_UNPACKED_GIB[path.suffix.lower()]):
        raise DataError(f"{path} unpacks to {size:.0f} GiB, where the limit is {limit}. {advice}")
