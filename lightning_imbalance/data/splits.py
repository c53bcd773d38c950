"""The one way to split: stratified, seeded, and without parting rows that belong together."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
from lightning.pytorch.utilities import rank_zero_info
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lightning_imbalance.data.files import SPLITS
from lightning_imbalance.data.label_sets import single_labels
from lightning_imbalance.data.stratification import stratify
from lightning_imbalance.errors import ConfigurationError, DataError, check_choice, some_of

Overlap = Literal["drop", "keep"]


@dataclass(frozen=True)
class Splitter:
    """Fills in the splits that the data does not give. See :class:`SplitDataModule` for the attributes."""

    val_fraction: float = 0.1
    test_fraction: float = 0.2
    seed: int = 0
    resplit: bool = False
    overlap: Overlap = "drop"
    fold: tuple[int, int] | None = None
    as_version_0_1: bool = False  # it neither spread small classes over the folds, nor knew identical images

    def __post_init__(self) -> None:
        check_choice("overlap", self.overlap, ("drop", "keep"))
        if self.fold is not None and not 0 <= self.fold[0] < self.fold[1] > 1:
            raise ConfigurationError("`fold` is a fold's number from 0, and then the number of folds: two or more.")
        if not (0 <= self.val_fraction < 1 and 0 <= self.test_fraction < 1):
            raise ConfigurationError("`val_fraction` and `test_fraction` must be at least 0 and below 1.")

    def split(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Give every row a ``split``, and leave out those that would leak.

        ``rows`` has the columns ``label``, ``split`` (its given one, or "train"), ``group`` and ``content``. Rows
        that share a group or their content belong together; "" in either ties a row to nothing.
        """
        rows = rows.reset_index(drop=True)
        if self.fold is not None and "labels" in rows:
            number, folds = self.fold
            names = ["test" if fold == number else "train" for fold in range(folds)]
            rows = rows.assign(split=self._assign_sets(rows, names, [1 / folds] * folds))
        elif self.fold is not None:
            rows = rows.assign(
                split=self._assign(
                    rows,
                    partial(_deal_fold, fold=self.fold, turns=None if self.as_version_0_1 else itertools.count()),
                )
            )
        else:
            rows = rows.assign(split="train") if self.resplit else self._without_overlap(rows)
        given = set(rows["split"].unique())
        if "train" not in given:
            raise DataError("No training rows are left: each is in, or tied to a row in, validation or test.")
        test = 0.0 if "test" in given else self.test_fraction
        val = 0.0 if "val" in given else self.val_fraction * (1 - test)
        if test or val:
            pool = rows["split"] == "train"
            fractions = {split: fraction for split, fraction in {"test": test, "val": val}.items() if fraction}
            rows.loc[pool, "split"] = (
                self._assign_sets(rows[pool], ["train", *fractions], [1 - test - val, *fractions.values()])
                if "labels" in rows
                else self._assign(rows[pool], partial(_deal, fractions=fractions))
            )
        return rows

    def _without_overlap(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Check given splits. The copy in the later split stays, so that a given test set is scored whole."""
        for column, what in (("content", "their input"), ("group", "a group")) * (rows["split"].nunique() > 1):
            rank = rows["split"].map({split: index for index, split in enumerate(SPLITS)})
            by_value = rank.groupby(rows[column])
            tied = rows[column] != ""
            earlier, later = tied & (rank < by_value.transform("max")), tied & (rank > by_value.transform("min"))
            if earlier.any():
                shared = " and ".join(
                    f"{count} {split}" for split, count in rows["split"][later].value_counts().items()
                )
                action = (
                    "Scores on them will be too high."
                    if self.overlap == "keep"
                    else f"Left out the {earlier.sum()} earlier row(s); --data.overlap keep would keep them."
                )
                rank_zero_info(f"The given splits leak: {shared} row(s) share {what} with an earlier split. {action}")
                rows = rows if self.overlap == "keep" else rows[~earlier]
        return rows

    def _assign(self, rows: pd.DataFrame, deal: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Give each row a split, by letting ``deal`` share out each class's shuffled bundles, given their sizes."""
        labels, names = pd.factorize(rows["label"], sort=True)
        bundles = _bundles(rows)
        # A bundle is split along with its rarest class.
        rarity = np.argsort(np.argsort(np.bincount(labels), kind="stable"))
        strata = pd.Series(rarity[labels]).groupby(bundles).min().to_numpy()
        sizes = np.bincount(bundles)
        assigned = np.full(len(sizes), "train", dtype=object)
        shuffled = np.random.default_rng(self.seed).permutation(len(sizes))
        for places in pd.Series(shuffled).groupby(strata[shuffled]).indices.values():
            members = shuffled[places]
            assigned[members] = deal(sizes[members])
        is_trained = (assigned == "train")[bundles]
        if (untrained := np.bincount(labels, is_trained)[labels] == 0).any():
            assigned[bundles[untrained]] = "train"
            is_trained = (assigned == "train")[bundles]
        splits = assigned[bundles]
        if self.fold is None and len(small := np.flatnonzero(np.bincount(labels, ~is_trained) == 0)):
            rank_zero_info(f"Too small to split, so only in training: the class(es) {some_of(names[small])}.")
        return splits

    def _assign_sets(self, rows: pd.DataFrame, splits: list[str], shares: list[float]) -> np.ndarray:
        """Give each multi-label row one of ``splits``."""
        labels, bundles = single_labels(rows), _bundles(rows)
        ids, names = pd.factorize(labels, sort=True)
        owners = bundles[labels.index]
        places = np.concatenate([owners, bundles]), np.concatenate([ids, np.full(len(rows), len(names))])
        counts = coo_array((np.ones(len(places[0]), int), places)).tocsr()
        assigned = np.array(splits, dtype=object)[stratify(counts, np.array(shares), np.random.default_rng(self.seed))]
        assigned[owners[~np.isin(ids, ids[assigned[owners] == "train"])]] = "train"
        return assigned[bundles]


def conflicting(rows: pd.DataFrame) -> pd.DataFrame:
    """Give the rows whose ``content`` also stands under another label."""
    repeated = rows[rows["content"].duplicated(keep=False) & (rows["content"] != "")]
    return repeated[repeated.groupby("content")["label"].transform("nunique") > 1].sort_values("content", kind="stable")


def long_tailed(rows: pd.DataFrame, class_names: list[str], factor: float, splitter: Splitter) -> pd.DataFrame:
    """Keep ``int(n_max * factor ** (-i / (K - 1)))`` training rows of class i. The test rows are set aside first."""
    if factor < 1 or splitter.resplit or splitter.fold:
        raise ConfigurationError("`imbalance_factor` must be 1 or more, and goes with neither `resplit` nor folds.")
    if "labels" in rows:
        raise ConfigurationError("`imbalance_factor` needs one class for each row, not multi-label data.")
    if not (rows["split"] == "test").any():
        rows = replace(splitter, val_fraction=0.0).split(rows)
    pool = rows[rows["split"] == "train"].sample(frac=1, random_state=splitter.seed)["label"]
    largest, last = pool.value_counts().max(), len(class_names) - 1
    sizes = {name: max(int(largest * (1 / factor) ** (index / last)), 1) for index, name in enumerate(class_names)}
    return rows.drop(pool.index[pool.groupby(pool).cumcount() >= pool.map(sizes)])


def _bundles(rows: pd.DataFrame) -> np.ndarray:
    """Number the sets of rows that are tied together, by content or by group."""
    everyone = np.arange(len(rows))
    firsts = []
    for column in ("content", "group"):
        codes = pd.factorize(rows[column])[0]
        first_with_code = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))  # codes come in order
        firsts.append(np.where(rows[column] == "", everyone, first_with_code[codes]))
    ties = coo_array((np.ones(2 * len(rows)), (np.tile(everyone, 2), np.concatenate(firsts))), shape=(len(rows),) * 2)
    return connected_components(ties, directed=False)[1]


def _deal(sizes: np.ndarray, fractions: dict[str, float]) -> np.ndarray:
    """Cut a shuffled run of bundles at the fractions, with at least one bundle for every split."""
    dealt = np.full(len(sizes), "train", dtype=object)
    if len(sizes) <= len(fractions):
        return dealt
    start = 0
    for index, (split, fraction) in enumerate(fractions.items()):
        middles = np.cumsum(sizes[start:]) - sizes[start:] / 2
        most = len(sizes) - start - (len(fractions) - index)
        count = np.clip(np.searchsorted(middles, fraction * sizes.sum()), 1, most)
        dealt[start : start + count] = split
        start += count
    return dealt


def _deal_fold(sizes: np.ndarray, fold: tuple[int, int], turns: Iterator[int] | None) -> np.ndarray:
    """Cut a shuffled run of bundles into equal folds, and test on one. Classes too small for that take turns."""
    number, folds = fold
    if turns is not None and len(sizes) < folds:
        return np.where(np.fromiter(turns, int, len(sizes)) % folds == number, "test", "train")
    middles = np.cumsum(sizes) - sizes / 2
    return np.where((middles * folds / sizes.sum()).astype(int) == number, "test", "train")
