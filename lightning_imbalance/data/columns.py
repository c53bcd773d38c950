"""Decides which columns of a table hold the input and the label."""

from dataclasses import dataclass

import pandas as pd
from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.data.classes import check_classes
from lightning_imbalance.data.files import split_named_by
from lightning_imbalance.data.label_sets import read_marks, read_sets, refuse_joined, single_labels, with_label_sets
from lightning_imbalance.data.tables import Table
from lightning_imbalance.errors import ConfigurationError, DataError, some_of

TEXT_NAMES = ("text", "sentence", "content", "body", "message", "review", "comment", "tweet", "query", "question",
              "description", "title", "文本")  # fmt: skip
PATH_NAMES = ("path", "image", "file", "filename", "file_name", "filepath", "file_path", "image_path")
LABEL_NAMES = ("label", "labels", "class", "category", "target", "intent", "topic", "sentiment", "diagnosis", "标签")


@dataclass(frozen=True)
class Columns:
    """The user's choice of columns. One left as ``None`` is found by its name, or by what it holds.

    Attributes:
        kind: What the input is called in arguments and messages: "text" or "path".
        separator: What joins several labels in a cell.
        marks: In place of ``label``, a column of zeros and ones for each label.
    """

    kind: str
    input: str | None = None
    label: str | None = None
    group: str | None = None
    separator: str | None = None
    marks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.marks and (self.label or self.separator):
            raise ConfigurationError("`label_columns` goes with neither `label_column` nor `label_separator`.")

    @property
    def header_names(self) -> list[str]:
        """The names by which a header row is recognised. A number is a position, not a name."""
        given = [name for name in (self.input, self.label, self.group, *self.marks) if name and not name.isdigit()]
        return [*given, *self._input_names, *LABEL_NAMES]

    @property
    def _input_names(self) -> tuple[str, ...]:
        return TEXT_NAMES if self.kind == "text" else PATH_NAMES

    def labelled_rows(self, table: Table, header: bool | None) -> pd.DataFrame:
        """Give ``input``, ``label``, ``group``, ``split``, ``id`` and ``where`` of every row with input and label."""
        input_column, label_column = self._choose(table)
        rows = pd.DataFrame({"input": table.text(input_column)})
        marks = [table.require(name) for name in self.marks]
        sets = read_marks(table, marks) if marks else read_sets(table, label_column, self.separator)
        rows = rows.assign(label=table.text(label_column)) if sets is None else with_label_sets(rows, sets)
        rows["group"] = table.text(table.require(self.group)).str.strip() if self.group else ""
        rows["split"] = _given_splits(table)
        rows["where"] = f"{table.source}:" + rows.index.astype(str)
        rows["id"] = table.ids()
        for column, what in (("label", "label"), ("input", self.kind)):
            if (empty := rows[column].str.strip() == "").any():
                lines = some_of(rows.index[empty].tolist())
                rank_zero_info(f"{table.source}: left out {empty.sum()} row(s) with no {what}, on lines {lines}.")
                rows = rows[~empty]
        if rows.empty:
            raise DataError(f"{table.source} has no row with both a {self.kind} and a label.")
        if header is None and not table.has_header and sets is None:
            self._refuse_unknown_header(table, rows)
        return rows

    def check_labels(self, rows: pd.DataFrame) -> None:
        """Refuse labels that cannot be classes, and ask about cells that may hold several."""
        if self.separator is None and "labels" not in rows:
            refuse_joined(rows["label"].unique())
        check_classes(single_labels(rows))

    def inputs(self, table: Table) -> pd.Series:
        """Give the input of every row of a table that need not have labels."""
        if self.input and (table.find(self.input) or table.cells.shape[1] > 1):
            return table.text(table.require(self.input))
        if table.cells.shape[1] == 1:
            return table.text(table.cells.columns[0])
        return table.text(_by_name(table, self._input_names, self.kind) or self._choose(table)[0])

    def _choose(self, table: Table) -> tuple[str, str]:
        found = table.require(self.input) if self.input else _by_name(table, self._input_names, self.kind)
        named = [table.require(name) for name in self.marks or filter(None, [self.label])]
        label = named[0] if named else _by_name(table, LABEL_NAMES, "label")
        taken = (found, label, *named, table.find("split"), table.find("id"), self.group and table.find(self.group))
        others = [column for column in table.cells.columns if column not in taken]
        if found is None and label is None and len(others) == 2:
            if len(lists := [name for name in others if pd.api.types.is_list_like(table.cells[name].iloc[0])]) == 1:
                return others[others[0] == lists[0]], lists[0]
            found, label = sorted(others, key=lambda column: -table.text(column).str.len().mean())
            if table.text(label).nunique() > table.text(found).nunique():
                found = label = None
        elif len(others) == 1 and (found is None) != (label is None):
            found, label = found or others[0], label or others[0]
        if found is None or label is None or found == label:
            raise DataError(
                f"Cannot tell which columns of {table.source} hold the {self.kind} and the label. Its columns are "
                f"{some_of(table.cells.columns, 20)}: name them with --data.{self.kind}_column and "
                "--data.label_column, or --data.label_columns if each label has a column."
            )
        return found, label

    def _refuse_unknown_header(self, table: Table, rows: pd.DataFrame) -> None:
        labels = rows["label"].str.strip()
        numbered = labels.str.fullmatch(r"[-+.\d]+")
        if (labels == labels.iloc[0]).sum() == 1 and not numbered.iloc[0] and not labels.is_unique:
            raise DataError(
                f"{rows['where'].iloc[0]}: cannot tell whether this row is a header, because no other row has the "
                f"label {labels.iloc[0]!r}. Pass --data.header true or --data.header false."
            )


def names_in(given: list[str] | str | None) -> tuple[str, ...]:
    """Read the names of columns from a list, or from one text with commas."""
    return tuple(name.strip() for name in given.split(",")) if isinstance(given, str) else tuple(given or ())


def _by_name(table: Table, names: tuple[str, ...], role: str) -> str | None:
    found = [column for name in names if (column := table.find(name))]
    if len(found) > 1 and table.find(names[0]) is None:
        raise DataError(
            f"{table.source}: each of {some_of(found)} could be the {role}. Choose with --data.{role}_column."
        )
    return found[0] if found else None


def _given_splits(table: Table) -> pd.Series | str:
    if (column := table.find("split")) is None:
        return ""
    cells = table.text(column)
    splits = {cell: split_named_by(cell) for cell in cells.unique()}
    if unknown := [cell for cell, split in splits.items() if split is None]:
        raise DataError(f"{table.source}: column {column!r} must say train, val or test, but has {some_of(unknown)}.")
    return cells.map(splits)
