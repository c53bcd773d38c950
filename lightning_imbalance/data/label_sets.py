"""Several labels for each row, as people write them: lists, joined cells, or a column for each label.

Such rows have the column ``labels``, a sorted tuple of names, and in ``label`` the same as a JSON list.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from lightning_imbalance.data.classes import class_ids
from lightning_imbalance.data.tables import Table, cell_text
from lightning_imbalance.errors import DataError, some_of

NO_SEPARATOR = "none"
_MARKS = {"1": True, "1.0": True, "true": True, "yes": True, "y": True, "x": True,
          "0": False, "0.0": False, "false": False, "no": False, "n": False}  # fmt: skip
_WRITTEN_LIST = re.compile(r"\s*(\[.*\]|\(.*\)|\{.*\})\s*", re.DOTALL)


class LabelNames(list[str]):
    """The class names of multi-label data. A classifier that is given them is multi-label."""

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return list, (list(self),)  # whatever saves them needs no class of ours to load them


def with_label_sets(rows: pd.DataFrame, sets: Iterable[Iterable[str]]) -> pd.DataFrame:
    """Give each row its set of labels."""
    codes, distinct = pd.factorize(pd.Series([tuple(own) for own in sets], dtype=object))
    ordered = pd.Series([tuple(sorted(set(own))) for own in distinct], dtype=object)
    return rows.assign(labels=ordered.to_numpy()[codes], label=ordered.map(written).to_numpy()[codes])


def written(names: Iterable[str]) -> str:
    """Write a set of labels for a cell."""
    return json.dumps(list(names), ensure_ascii=False)


def sets_in(rows: pd.DataFrame) -> list[tuple[str, ...]]:
    """Give each row's labels, also where a file had a single one for each."""
    sets = rows["labels"] if "labels" in rows else rows["label"]
    return [own if isinstance(own, tuple) else (label,) for own, label in zip(sets, rows["label"], strict=True)]


def single_labels(rows: pd.DataFrame) -> pd.Series:
    """Give every label of every row, indexed by the row's position."""
    return pd.Series(sets_in(rows), dtype=object).explode().dropna() if "labels" in rows else rows["label"]


def renamed(rows: pd.DataFrame, rename: Callable[[pd.Series], pd.Series]) -> pd.DataFrame:
    """Pass all labels through a function, whether a row has one or several."""
    labels = single_labels(rows)
    if "labels" not in rows:
        return rows.assign(label=rename(labels))
    names = dict(zip(labels, rename(labels), strict=True))
    return with_label_sets(rows, ([names[label] for label in own] for own in sets_in(rows)))


def set_table(rows: pd.DataFrame, names: list[str]) -> np.ndarray:
    """Give a ``(rows, labels)`` table of zeros and ones."""
    labels, table = single_labels(rows.assign(labels=sets_in(rows))), np.zeros((len(rows), len(names)), np.uint8)
    table[labels.index, class_ids(labels, names)] = 1
    return table


def sets_of_table(table: np.ndarray, names: Sequence[Any]) -> list[list[str]]:
    """Undo :func:`set_table`."""
    spelt = np.array(list(map(str, names)), dtype=object)
    return [spelt[row].tolist() for row in table.astype(bool)]


def read_sets(table: Table, column: str, separator: str | None) -> list[list[str]] | None:
    """Read a column of lists, or of labels joined by ``separator``. Give ``None`` if it has one label a row."""
    cells, separator = table.cells[column], None if separator == NO_SEPARATOR else separator
    if not (separator or (cells.dtype == object and cells.map(pd.api.types.is_list_like).any())):
        return None
    sets = [_parts(cell, separator, f"{table.source}, line {line}") for line, cell in cells.items()]
    is_vector = len(sets[0]) > 1 and all(len(own) == len(sets[0]) and {*own} <= {"0", "1"} for own in sets)
    return sets_of_table(np.array(sets) == "1", range(len(sets[0]))) if is_vector else sets


def read_marks(table: Table, columns: Sequence[str]) -> list[list[str]]:
    """Read a column of zeros and ones for each label. Where none says no, an empty cell does."""
    marks = []
    for column in columns:
        cells = table.text(column).str.strip().str.casefold()
        values = cells.astype(object).map(_MARKS)
        if (odd := values.isna() & ((cells != "") | values.eq(False).any())).any():
            raise DataError(
                f"{table.source}, line {odd.idxmax()}: column {column!r} must say 0 or 1, but has "
                f"{some_of(cells[odd].unique())}. Decide those rows, or leave them out."
            )
        marks.append(values.eq(True).to_numpy(bool))
    return sets_of_table(np.column_stack(marks), columns)


def refuse_joined(labels: Iterable[str]) -> None:
    """Ask about labels that look like several others, joined."""
    alone = {label.strip() for label in labels}
    for separator in "|;,+/& ":
        joined = {label: {part.strip(" []'\"") for part in label.split(separator)} - {""} for label in sorted(alone)}
        uses = Counter(part for parts in joined.values() for part in parts)
        for label, parts in joined.items():
            # The likelier a sign is to be part of a name, the more it takes.
            shared = [uses[part] > 1 if separator in "|;," else part in alone for part in parts]
            if len(parts) > 1 and (any if separator in "|;" else all)(shared):
                raise DataError(
                    f"The label {label!r} looks like several, joined by {separator!r}. If a row can have several "
                    f"labels, pass --data.label_separator '{separator}'. If each cell is one class, pass "
                    f"--data.label_separator {NO_SEPARATOR}."
                )


def _parts(cell: Any, separator: str | None, where: str) -> list[str]:
    if isinstance(cell, str) and separator:
        if _WRITTEN_LIST.fullmatch(cell):  # as pandas writes a list into a CSV file
            with suppress(ValueError, SyntaxError, TypeError):
                return _parts(ast.literal_eval(cell.strip()), None, where)
        cell = cell.strip().removeprefix("[").removesuffix("]") if re.fullmatch(r"\s*\[[^][]*\]\s*", cell) else cell
        cell = cell.split(separator)
    parts = cell if pd.api.types.is_list_like(cell) else [cell]
    if isinstance(cell, dict) or any(map(pd.api.types.is_list_like, parts)):
        raise DataError(f"{where}: the labels must be a list of names or numbers, not {cell!r:.60}.")
    return [text for part in parts if (text := cell_text(part).strip())]
