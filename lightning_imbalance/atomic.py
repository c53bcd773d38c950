"""Writes files and folders so that they appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def drafted(target: str | Path) -> Iterator[Path]:
    """Give a path to write a file or make a folder at. If that succeeds, it takes the target's place in one step."""
    target = Path(target)
    if target.exists() and not (target.is_file() or target.is_dir()):  # a pipe or a device, such as /dev/stdout
        yield target
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, since a move between file systems is a copy.
    draft = target.with_name(f".{target.stem}.{secrets.token_hex(4)}.part{target.suffix}")
    try:
        yield draft
        for file in filter(Path.is_file, (draft, *draft.rglob("*"))):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)


def write_whole(target: str | Path, content: str | bytes | memoryview) -> None:
    """Write a file in one step. Text is written as UTF-8."""
    with drafted(target) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def remove_drafts(folder: Path) -> None:
    """Clear away what a killed process left in a folder that only it was writing to."""
    for draft in folder.rglob(".*.????????.part*"):
        draft.unlink(missing_ok=True)
