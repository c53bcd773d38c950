"""Decides which columns of a table hold the input and the label."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.data.classes import check_classes
from lightning_imbalance.data.files import split_named_by
from lightning_imbalance.data.label_sets import read_marks, read_sets, refuse_joined, single_labels, with_label_sets
from lightning_imbalance.data.readers.any_table import read_table
from lightning_imbalance.data.tables import Table, cell_text, is_blank
from lightning_imbalance.errors import ConfigurationError, DataError, UnlabelledError, some_of

TEXT_NAMES = ("text", "sentence", "content", "body", "message", "review", "comment", "tweet", "query", "question",
              "description", "title", "文本")  # fmt: skip
PATH_NAMES = ("path", "image", "file", "filename", "file_name", "filepath", "file_path", "image_path")
LABEL_NAMES = ("label", "labels", "class", "category", "target", "intent", "topic", "sentiment", "diagnosis", "标签")
OTHER_COLUMN = "input."  # goes before the name of each further column of the rows to predict


@dataclass(frozen=True)
class Columns:
    """The user's choice of columns. One left as ``None`` is found by its name, or by what it holds.

    Attributes:
        kind: What the input is called in arguments and messages: "text" or "path".
        separator: What joins several labels in a cell.
        marks: In place of ``label``, a column of zeros and ones for each label.
        trained_on: The columns of the training file, and then those of them that held the input.
        keeps_others: Whether the rows to predict bring their further columns along.
    """

    kind: str
    input: str | list[str] | None = None
    label: str | None = None
    group: str | None = None
    separator: str | None = None
    marks: tuple[str, ...] = ()
    id: str | None = None
    sheet: str | None = None
    trained_on: tuple[list[str], list[str]] = ([], [])
    keeps_others: bool = False

    def __post_init__(self) -> None:
        if self.marks and (self.label or self.separator):
            raise ConfigurationError("`label_columns` goes with neither `label_column` nor `label_separator`.")

    @property
    def header_names(self) -> list[str]:
        """The names by which a header row is recognised. A number is a position, not a name."""
        inputs = [*names_in(self.input), *[self.input] * isinstance(self.input, str), *self.trained_on[1]]
        given = [
            str(own)
            for own in (*inputs, self.label, self.group, self.id, *self.marks)
            if own and not str(own).isdigit()
        ]
        return [*given, *self._input_names, *LABEL_NAMES]

    @property
    def _input_names(self) -> tuple[str, ...]:
        return TEXT_NAMES if self.kind == "text" else PATH_NAMES

    def read(self, path: Path, encoding: str, header: bool | None, delimiters: str = "\t;,|") -> Table:
        """Read a table that has these columns."""
        return read_table(path, self.header_names, encoding, header, delimiters, self.sheet)

    def labelled_rows(self, table: Table, header: bool | None) -> pd.DataFrame:
        """Give ``input``, ``label``, ``group``, ``split``, ``id`` and ``where`` of every row with input and label."""
        inputs, label = self.choose(table)
        marks, group = [table.require(name) for name in self.marks], self.group and table.require(self.group)
        others = {"id": table.id_column(self.id), "group": group, "split": table.find("split")}
        roles = {self.kind: inputs, "label": marks or [label]} | {role: [own] for role, own in others.items() if own}
        table.say_what_is_read(roles)
        rows = pd.DataFrame({"input": _joined(table, inputs)})
        sets = read_marks(table, marks) if marks else read_sets(table, label, self.separator)
        rows = rows.assign(label=table.text(label)) if sets is None else with_label_sets(rows, sets)
        rows["group"] = table.text(group).str.strip() if group else ""
        rows["split"] = _given_splits(table)
        rows["where"] = f"{table.source}:" + table.lines
        rows["id"] = table.ids(self.id)
        for column, what in (("label", "label"), ("input", self.kind)):
            if (empty := is_blank(rows[column])).all():
                raise UnlabelledError(f"{table.source} has no row with both a {self.kind} and a label.")
            if empty.any():
                lines = some_of(rows.index[empty].tolist())
                rank_zero_info(f"{table.source}: left out {empty.sum()} row(s) with no {what}, on lines {lines}.")
                rows = rows[~empty]
        if header is None and not table.has_header and sets is None:
            self._refuse_unknown_header(table, rows)
        return rows

    def check_labels(self, rows: pd.DataFrame, are_cells: bool = True) -> None:
        """Refuse labels that cannot be classes, and ask about cells that may hold several."""
        if are_cells and self.separator is None and "labels" not in rows:
            refuse_joined(rows["label"].unique())
        check_classes(single_labels(rows))

    def unlabelled_rows(self, table: Table) -> pd.DataFrame:
        """Give the ``id`` and ``input`` of every row of a table that need not have labels."""
        inputs, id_column = self._inputs_alone(table), self.id and table.find(self.id)
        table.say_what_is_read({self.kind: inputs, "id": [own for own in [table.id_column(id_column)] if own]})
        rows = pd.DataFrame({"id": table.ids(id_column), "input": _joined(table, inputs)})
        used = (*inputs[: len(inputs) == 1], table.id_column(id_column))
        others = [name for name in table.cells.columns if self.keeps_others and name not in used]
        return rows.assign(**{OTHER_COLUMN + name: table.cells[name].map(_as_cell) for name in others})

    def _inputs_alone(self, table: Table) -> list[str]:
        columns, (trained, inputs) = list(table.cells.columns), self.trained_on
        if len(columns) == 1:
            return columns
        if self.input:
            return self._given_inputs(table)
        if inputs and (columns == trained or (table.has_header and all(map(table.find, inputs)))):
            return list(map(table.require, inputs))
        if not table.has_header and table.delimiter == ",":
            raise DataError(
                f"{table.source}, line {table.cells.index[0]}: cannot tell whether the commas part columns, or belong "
                f"to the {self.kind}. Put a header above the rows, or name the column with --data.{self.kind}_column."
            )
        return [found] if (found := self._input_by_name(table)) else self.choose(table)[0]

    def _given_inputs(self, table: Table) -> list[str]:
        is_one = isinstance(self.input, str) and table.find(self.input)
        return list(map(table.require, [is_one] if is_one else names_in(self.input)))

    def _input_by_name(self, table: Table) -> str | None:
        found = _by_name(table, self._input_names, self.kind)
        if found is None or self.kind != "text" or table.find("text"):
            return found
        sample = table.cells.head(1000).drop(
            columns=[table.find(own) for own in (self.label, self.id) if own and table.find(own)]
        )
        words = {
            name: own.map(lambda cell: len(cell.split()) if isinstance(cell, str) else 0).mean()
            for name, own in sample.items()
        }
        if (longest := max(words, key=words.__getitem__)) != found and words[longest] > max(words.get(found, 0), 3):
            raise DataError(
                f"{table.source}: each of {some_of([found, longest])} could be the text. Choose one or both, as in "
                f"--data.text_column '[{found},{longest}]'."
            )
        return found

    def choose(self, table: Table) -> tuple[list[str], str]:
        """Give the columns of the input, and that of the label."""
        given = self._given_inputs(table)
        found = given[0] if given else self._input_by_name(table)
        if (named := [*self.marks, *filter(None, [self.label])]) and found and not any(map(table.find, named)):
            raise UnlabelledError(
                f"{table.source} has no column {named[0]!r}. Its columns are {some_of(table.cells.columns, 20)}."
            )
        named = list(map(table.require, named))
        label = named[0] if named else _by_name(table, LABEL_NAMES, "label")
        taken = (
            found,
            label,
            *given,
            *named,
            table.find("split"),
            table.id_column(self.id),
            self.group and table.find(self.group),
        )
        others = [column for column in table.cells.columns if column not in taken]
        if found is None and label is None and len(others) == 2:
            if len(lists := [name for name in others if pd.api.types.is_list_like(table.cells[name].iloc[0])]) == 1:
                return [others[others[0] == lists[0]]], lists[0]
            found, label = sorted(others, key=lambda column: -table.text(column).str.len().mean())
            if table.text(label).nunique() > table.text(found).nunique():
                found = label = None
        elif len(others) == 1 and (found is None) != (label is None):
            found, label = found or others[0], label or others[0]
        if found is None or label is None or found == label:
            first_row = "" if table.has_header else f", and its first row is {some_of(table.cells.iloc[0], 20):.200}"
            raise (UnlabelledError if found and not (label or others) else DataError)(
                f"Cannot tell which columns of {table.source} hold the {self.kind} and the label. Its columns are "
                f"{some_of(table.cells.columns, 20)}{first_row}: name them with --data.{self.kind}_column and "
                "--data.label_column, or --data.label_columns if each label has a column."
            )
        return given or [found], label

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


def _joined(table: Table, columns: list[str]) -> pd.Series:
    first, *others = map(table.text, columns)
    return first.str.cat(others, sep="\n").str.strip() if others else first


def _as_cell(value: object) -> str:
    return json.dumps(np.asarray(value).tolist(), default=str) if pd.api.types.is_list_like(value) else cell_text(value)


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
