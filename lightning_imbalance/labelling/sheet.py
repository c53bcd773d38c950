"""CSV, for labelling classes in a spreadsheet."""

import io
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from lightning_imbalance.data.tables import read_table
from lightning_imbalance.labelling.answers import SKIP, Answer
from lightning_imbalance.labelling.items import Item, Task
from lightning_imbalance.reports.spreadsheet import as_written, write_csv

ADVICE = f"Fill in the column 'label', with {SKIP} where you cannot say, and save the file where it is."


def request_files(name: str, items: list[Item], task: Task, classes: list[str]) -> dict[str, bytes]:
    """Give the files to label, by name. The suggestion has its own column, so an untouched row has no label."""
    rows = [(item.id, item.input, item.suggestion, "", "") for item in items]
    columns = ["id", "path" if task == "image" else "text", "suggestion", "label", "annotator"]
    write_csv(pd.DataFrame(rows, columns=columns), text := io.StringIO())
    return {f"{name}.csv": text.getvalue().encode("utf-8-sig")}  # Excel needs the mark to read UTF-8


def read_answers(path: Path, encoding: str) -> Iterator[Answer]:
    """Read the rows that have a label, from CSV or xlsx."""
    table = read_table(path, ["id", "label"], encoding)
    ids, labels = (table.text(table.require(name)) for name in ("id", "label"))
    people = table.text(column) if (column := table.find("annotator")) else pd.Series("", ids.index)
    for line in ids.index[labels.str.strip() != ""]:
        yield Answer(
            f"{path.name}, row {line}", ids[line].strip(), as_written(labels[line]), people[line].strip() or None
        )
