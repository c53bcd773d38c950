"""Keeps a frozen encoder's features on disk."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_imbalance.errors import DataError


@dataclass(frozen=True)
class FeatureCache:
    """One model's part of an SQLite file, which several models and processes can share.

    Attributes:
        path: The file.
        model: Identifies the weights and the preprocessing.
        gigabytes: Beyond this size, the features that were written first make room.
    """

    path: Path
    model: bytes
    gigabytes: float

    def features(self, inputs: list[bytes], encode: Callable[[Tensor], Tensor]) -> Tensor:
        """Give each input's features, on the CPU. ``encode`` gets the places of those that are not kept yet."""
        keys = [hashlib.sha256(self.model + content).digest() for content in inputs]
        with self._opened() as database:
            found = dict(
                database.execute(f"SELECT key, value FROM features WHERE key IN ({','.join('?' * len(keys))})", keys)
            )
        if missing := {key: place for place, key in enumerate(keys) if key not in found}:
            encoded = encode(torch.tensor(list(missing.values()))).float().cpu().numpy()
            new = {key: row.astype("<f4").tobytes() for key, row in zip(missing, encoded, strict=True)}
            with self._opened() as database:
                database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", new.items())
                self._make_room(database)
            found |= new
        return torch.tensor(np.frombuffer(b"".join(found[key] for key in keys), "<f4")).view(len(keys), -1)

    def _make_room(self, database: sqlite3.Connection) -> None:
        used = """SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        oldest = "DELETE FROM features WHERE rowid IN (SELECT rowid FROM features ORDER BY rowid LIMIT 256)"
        while database.execute(used).fetchone()[0] > self.gigabytes * 2**30 and database.execute(oldest).rowcount:
            pass

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=120)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, value BLOB)")
                yield database
        except sqlite3.Error as error:
            raise DataError(f"The feature cache {self.path} failed: {error}. It is safe to delete.") from error


class RecentFeatures:
    """Features in memory, for weights that will soon change."""

    def __init__(self) -> None:
        self._found: dict[bytes, Tensor] = {}

    def features(self, inputs: list[bytes], encode: Callable[[Tensor], Tensor]) -> Tensor:
        """Do as :meth:`FeatureCache.features` does."""
        keys = [hashlib.sha256(content).digest() for content in inputs]
        if missing := {key: place for place, key in enumerate(keys) if key not in self._found}:
            self._found.update(zip(missing, encode(torch.tensor(list(missing.values()))).cpu(), strict=True))
        return torch.stack([self._found[key] for key in keys])

    def clear(self) -> None:
        """Forget them."""
        self._found.clear()


def model_digest(weights: dict[str, Tensor], settings: object) -> bytes:
    """Digest all that decides an input's features."""
    digest = hashlib.sha256(str(settings).encode())
    for value in weights.values():
        digest.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.digest()


def checksum(weights: dict[str, Tensor]) -> Tensor:
    """Sum each tensor's bits as integers: quick enough for every checkpoint, and the same on any device."""
    whole = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    sums = [value.view(kind := whole[value.element_size()]).sum(dtype=kind).long() for value in weights.values()]
    return torch.stack(sums).cpu()
