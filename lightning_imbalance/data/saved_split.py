"""A run's split, saved by the content of its rows, so that it holds whatever becomes of the files."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from lightning_imbalance.data.files import SPLITS
from lightning_imbalance.errors import ConfigurationError

SPLIT_FORMAT = 1


def digests(values: Iterable[str | bytes]) -> np.ndarray:
    """Give a 64-bit digest of each value."""
    encoded = (value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value for value in values)
    return np.frombuffer(b"".join(hashlib.blake2b(own, digest_size=8).digest() for own in encoded), "<i8").copy()


class Changes(NamedTuple):
    """How data differs from a saved split: its new rows, and by split the rows that are gone or have another label."""

    added: int
    removed: dict[str, int]
    relabelled: dict[str, int]

    def __str__(self) -> str:
        parts = [f"{self.added:,} row(s) are new or have a new input, and are left out"] * bool(self.added)
        parts += [f"{count:,} {split} row(s) are gone or have a new input" for split, count in self.removed.items()]
        return "; ".join(
            parts + [f"{count:,} {split} row(s) have a new label" for split, count in self.relabelled.items()]
        )


@dataclass(frozen=True, eq=False)
class SavedSplit:
    """A digest of each row's ``content`` and ``label``, and its ``split``, in the order of the data sets."""

    table: pd.DataFrame

    @classmethod
    def of_rows(cls, contents: np.ndarray, labels: np.ndarray, splits: pd.Series) -> "SavedSplit":
        """Take the digests of rows that have been split."""
        return cls(pd.DataFrame({"content": contents, "label": labels, "split": pd.Index(SPLITS).get_indexer(splits)}))

    @classmethod
    def of_state(cls, state: dict[str, Any]) -> "SavedSplit":
        """Undo :meth:`state`."""
        if state["split_format"] > SPLIT_FORMAT:
            raise ConfigurationError(
                "The checkpoint's split is from a later version of lightning-imbalance. Upgrade it."
            )
        return cls(pd.DataFrame({name: state[name].long().numpy() for name in ("content", "label", "split")}))

    def state(self) -> dict[str, Any]:
        """Give it as tensors, for a checkpoint."""
        columns = {name: torch.tensor(values.to_numpy()) for name, values in self.table.items()}
        return {"split_format": SPLIT_FORMAT, **columns, "split": columns["split"].byte()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SavedSplit) and np.array_equal(self.table, other.table)

    def trained_on(self, contents: np.ndarray) -> np.ndarray:
        """Mark the contents that training has seen."""
        return np.isin(contents, self.table["content"][self.table["split"] == 0])

    def find_in(self, present: "SavedSplit", ignored: Iterable[str]) -> tuple[pd.Series, Changes]:
        """Give the saved split of each present row that has one, by its position, in the saved order."""
        kept = ~np.isin(np.arange(len(SPLITS)), [SPLITS.index(split) for split in ignored])
        saved, now = (own.table[kept[own.table["split"]]].reset_index(names="place") for own in (self, present))
        pairs = []
        for keys in (["content", "label"], ["content"]):  # identical rows first, and then those with a new label
            left, right = (own.assign(copy=own.groupby(keys).cumcount()) for own in (saved, now))
            pairs.append(found := left.merge(right, on=[*keys, "copy"], suffixes=("", "_now")))
            saved, now = saved[~saved["place"].isin(found["place"])], now[~now["place"].isin(found["place_now"])]
        matched, names = pd.concat(pairs).sort_values("place"), dict(enumerate(SPLITS))
        removed, relabelled = (own["split"].map(names).value_counts().to_dict() for own in (saved, pairs[1]))
        return matched.set_index("place_now")["split"].map(names), Changes(len(now), removed, relabelled)
