"""From labels as people write them to class names and ids."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd
import regex
from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.core.targets import MAX_CLASSES
from lightning_imbalance.errors import DataError, some_of

SimilarLabels = Literal["refuse", "merge", "keep"]
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")


def tidy_labels(labels: pd.Series, similar: SimilarLabels) -> pd.Series:
    """Trim labels, and settle those that differ only in how they were typed."""
    counts = labels.value_counts()
    if len(counts) > MAX_CLASSES:
        raise DataError(
            f"There are {len(counts):,} different labels, where the limit is {MAX_CLASSES:,}. Are they ids?"
        )
    renamed = {label: " ".join(label.split()) for label in counts.index}
    if spaced := [label for label, trimmed in renamed.items() if label != trimmed]:
        rank_zero_info(f"Removed stray spaces from the labels {some_of(spaced)}.")
    by_look: dict[str, str] = {}
    for label in sorted(renamed.values(), key=len):  # the plainest first
        by_look.setdefault(_look_of(label), label)
    if hidden := [ascii(label) for label in renamed.values() if by_look[_look_of(label)] != label]:
        rank_zero_info(f"Read {', '.join(hidden[:8])} as the label(s) that look the same.")
    renamed = {label: by_look[_look_of(trimmed)] for label, trimmed in renamed.items()}
    spellings = defaultdict(list)  # the commonest first
    for label in dict.fromkeys(renamed.values()):
        spellings[spelling_key(label)].append(label)
    if (alike := [group for group in spellings.values() if len(group) > 1]) and similar == "refuse":
        raise DataError(
            f"Some labels differ only in case, width, a full stop or how a number is written: {some_of(alike)}. "
            "Pass --data.similar_labels merge if they mean the same class, or keep if they do not."
        )
    if alike and similar == "merge":
        rank_zero_info(f"Merged the labels {some_of(alike)}, each under its first spelling.")
        renamed = {label: spellings[spelling_key(trimmed)][0] for label, trimmed in renamed.items()}
    return labels.map(renamed) if any(old != new for old, new in renamed.items()) else labels.astype("str")


def _look_of(label: str) -> str:
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", label).split()))


def spelling_key(label: str) -> str | float:
    """Reduce a label to what stays the same however it is typed."""
    plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label
    return float(plain) if _NUMBER.fullmatch(plain) and len(plain) < 16 else plain


def thresholded(labels: pd.Series, threshold: float) -> pd.Series:
    """Turn ratings into two classes."""
    ratings = pd.to_numeric(labels, errors="coerce")
    if ratings.isna().any():
        raise DataError(f"`label_threshold` needs numbers, but the labels include {some_of(labels[ratings.isna()])}.")
    return pd.Series(np.where(ratings >= threshold, f"{threshold:g} or more", f"below {threshold:g}"), labels.index)


def ordered_names(labels: Iterable[str]) -> list[str]:
    """Order class names: by value if all are numbers, otherwise alphabetically.

    Example:
        >>> ordered_names(["10", "9", "10"]), ordered_names(["b", "10", "9"])
        (['9', '10'], ['10', '9', 'b'])
    """
    names = sorted(set(labels))
    return sorted(names, key=float) if all(map(_NUMBER.fullmatch, names)) else names


def named(labels: pd.Series, names: list[str]) -> pd.Series:
    """Put names in place of numbers, counted from 0."""
    found = labels.map({**{name: name for name in names}, **{str(number): name for number, name in enumerate(names)}})
    if found.isna().any():
        raise DataError(f"`label_names` has no name for {some_of(labels[found.isna()].unique())}.")
    return found


def check_classes(labels: pd.Series) -> None:
    """Refuse labels that cannot be classes."""
    distinct = labels.unique()
    if len(distinct) < 2:
        raise DataError(f"Every row has the label {some_of(distinct)}. Classification needs two classes or more.")
    if len(distinct) > max(0.5 * len(labels), 9):
        raise DataError(
            f"The {len(labels)} rows have {len(distinct)} different labels ({some_of(distinct, 3)}), which looks "
            "like ids or free text. Name the label column with --data.label_column."
        )


def class_ids(labels: pd.Series, names: list[str]) -> np.ndarray:
    """Number labels by their place in ``names``."""
    ids = pd.Index(names).get_indexer(labels)
    if (ids < 0).any():
        by_look = {_look_of(name): place for place, name in enumerate(names)}
        ids[ids < 0] = [by_look.get(_look_of(label), -1) for label in labels[ids < 0]]
    if (ids < 0).any():
        raise DataError(
            f"The data has labels that the model does not know: {some_of(labels[ids < 0].unique())}. "
            f"Its classes are {some_of(names)}."
        )
    return ids.astype(np.int64)
