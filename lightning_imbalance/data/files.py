"""Finds, fetches and opens the files that a user names."""

import hashlib
import json
import re
import shutil
import tempfile
import urllib.request
import zlib
from collections.abc import Iterator, Sequence
from gzip import BadGzipFile
from http.client import HTTPException
from lzma import LZMAError
from pathlib import Path
from typing import Any

from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.utilities import rank_zero_info
from platformdirs import user_cache_path

from lightning_imbalance.data.limits import MAX_UNPACKED_TEXT, split_lines
from lightning_imbalance.errors import ConfigurationError, DataError, some_of

SPLITS = ("train", "val", "test")
_SPLIT_WORDS = {
    "train": re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])"),
    "val": re.compile(r"(?<![a-z])(val|valid|validation|dev|devel|development|testa)(set|data)?(?![a-z])"),
    "test": re.compile(r"(?<![a-z])(test(ing)?|testb)(set|data)?(?![a-z])"),
}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}


def cache_folder() -> Path:
    """Where downloads are kept."""
    return user_cache_path("lightning-imbalance", ensure_exists=True)


def local_path(location: str | Path, remote_files: Sequence[str] = ()) -> Path:
    """Turn a path or URL into an existing path. With ``remote_files``, a URL is the folder that holds them."""
    if not (url := str(location)).startswith(("http://", "https://")):
        if not (path := Path(location).expanduser()).exists():
            raise DataError(f"{path} does not exist.")
        return path
    folder = cache_folder() / hashlib.sha256(url.encode()).hexdigest()[:16]
    if not remote_files:
        return _download(url, folder / Path(url.partition("?")[0]).name)
    for name in remote_files:
        _download(f"{url.rstrip('/')}/{name}", folder / name)
    return folder


def _download(url: str, target: Path) -> Path:
    if target.exists():
        return target
    rank_zero_info(f"Downloading {url}")
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        partial = Path(scratch, "partial")
        try:
            with urllib.request.urlopen(url, timeout=60) as response, partial.open("wb") as file:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise HTTPException(f"the last {response.length} bytes never came")
        except (OSError, HTTPException) as error:
            raise DataError(f"Could not download {url}: {error}. Fetch it yourself and give its path.") from error
        return partial.replace(target)


def check_unused(folder: Path) -> None:
    """Refuse to write a new folder where something is already."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ConfigurationError(f"{folder} exists and is not an empty folder. Choose another.")


def visible_entries(folder: Path) -> list[Path]:
    """List a folder in order, without the clutter that operating systems leave in it."""
    clutter = ("__MACOSX", "Thumbs.db", "desktop.ini")
    return sorted(
        path for path in folder.iterdir() if not path.name.startswith((".", "~$")) and path.name not in clutter
    )


def files_under(folder: Path) -> list[Path]:
    """List the visible files in a folder and its subfolders, in order."""
    files: list[Path] = []
    pending, seen = [folder], set()
    while pending:
        if (real := (current := pending.pop()).resolve()) in seen:
            raise DataError(f"A link leads to {real} a second time, as {current}. Remove the link.")
        seen.add(real)
        for entry in visible_entries(current):
            (pending if entry.is_dir() else files).append(entry)
    return sorted(files)


def split_named_by(name: str) -> str | None:
    """Tell which split a file, folder or cell names.

    Example:
        >>> [split_named_by(name) for name in ("wnut17train.conll", "Dev", "contest.csv")]
        ['train', 'val', None]
    """
    return next((split for split, words in _SPLIT_WORDS.items() if words.search(name.lower())), None)


def exact_split(name: str) -> str | None:
    """Tell which split a name is, with nothing else in it."""
    return next((split for split, words in _SPLIT_WORDS.items() if words.fullmatch(name.lower())), None)


def split_files(path: Path) -> dict[str, Path]:
    """Find the file of each split in a folder. A single file counts as the training one."""
    if path.is_file():
        return {"train": path}
    files = [entry for entry in visible_entries(path) if entry.is_file()]
    found = {split: [file for file in files if split_named_by(file.name) == split] for split in SPLITS}
    if not found["train"]:
        held = some_of(file.name for file in files) or "no files"
        raise DataError(f"{path} has no file with 'train' in its name (it holds {held}). Give the file's own path.")
    for split, candidates in found.items():
        if len(candidates) > 1:
            raise DataError(
                f"{path} has several {split} files: {some_of(file.name for file in candidates)}. "
                "Name each split's file with `path`, `val_path` and `test_path`."
            )
    chosen = {split: candidates[0] for split, candidates in found.items() if candidates}
    if left := [file.name for file in files if file not in chosen.values()]:
        rank_zero_info(f"{path}: leaves {some_of(left)}, whose names say no split.")
    return chosen


def format_of(path: Path) -> str:
    """Give a file's suffix, beneath that of any compression."""
    return Path(path.stem if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


def read_text(path: Path, encoding: str) -> str:
    """Read a text file, which may be compressed, with any line ends and without its byte-order mark."""
    compression = _COMPRESSIONS.get(path.suffix.lower())
    try:
        with OpenFile(LocalFileSystem(), str(path), "rt", compression, encoding) as file:
            text = file.read(MAX_UNPACKED_TEXT if compression else -1).removeprefix("\ufeff")
            if file.read(1):
                raise DataError(f"{path} unpacks to over {MAX_UNPACKED_TEXT:,} characters. Unpack it yourself.")
    except (EOFError, BadGzipFile, LZMAError, zlib.error) as error:
        raise DataError(f"{path} cannot be unpacked: {error}") from None
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"{path} cannot be read as {encoding} ({error}). Save it as UTF-8, or name its encoding, as in "
            "--data.encoding cp1252, gb18030 or utf-16."
        ) from None
    if "\0" in text:
        raise DataError(f"{path} is not {encoding} text: it holds NUL bytes. If it is UTF-16, name that encoding.")
    return text


def json_records(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Read JSON Lines, or one JSON list, giving each object with its line or its place in the list."""
    text = read_text(path, encoding)
    whole = bool(re.match(r"\s*(\[|\{\s*\n)", text))  # a list, or an object that is spread over lines
    for line_number, line in [(1, text)] if whole else enumerate(split_lines(text, path), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            raise DataError(f"{path}, line {line_number + error.lineno - 1}: invalid JSON ({error.msg}).") from None
        except (RecursionError, ValueError) as error:  # too deep, or a number of thousands of digits
            raise DataError(f"{path}, line {line_number}: JSON that cannot be read ({error}).") from None
        for number, record in enumerate(value, 1) if whole and isinstance(value, list) else [(line_number, value)]:
            if not isinstance(record, dict):
                raise DataError(f"{path}, line {number}: expected a JSON object, not {type(record).__name__}.")
            yield number, record
