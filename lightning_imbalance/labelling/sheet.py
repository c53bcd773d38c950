"""CSV, for labelling classes in a spreadsheet."""

import io
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from lightning_imbalance.data.readers.any_table import read_table
from lightning_imbalance.errors import DataError
from lightning_imbalance.labelling.answers import NOTHING, SKIP, Answer
from lightning_imbalance.labelling.items import Form, Item
from lightning_imbalance.reports.spreadsheet import as_written, write_csv

ADVICE = f"Fill in the column 'label', with {SKIP} where you cannot say, and save the file where it is."
SEVERAL = f" Put ; between several labels, and write {NOTHING} where none applies."
KEEPS_ITEMS = False


def request_files(name: str, items: list[Item], form: Form) -> dict[str, bytes]:
    """Give the files to label, by name. The suggestion has its own column, so an untouched row has no label."""
    rows = [
        (item.id, item.input, "; ".join(item.suggestion or ()) if form.multi_label else item.suggestion, "", "")
        for item in items
    ]
    columns = ["id", "path" if form.task == "image" else "text", "suggestion", "label", "annotator"]
    write_csv(pd.DataFrame(rows, columns=columns), text := io.StringIO())
    return {f"{name}.csv": text.getvalue().encode("utf-8-sig")}  # Excel needs the mark to read UTF-8


def read_answers(path: Path, encoding: str) -> Iterator[Answer]:
    """Read every row of a CSV or xlsx file, with its label if it has one."""
    table = read_table(path, ["id", "label", "item_id"], encoding)
    if table.find("item_id"):
        raise DataError(
            "it is a labelling tool's CSV export. Export as JSON from Label Studio, or as JSONL from doccano."
        )
    ids, labels = (table.text(table.require(name)) for name in ("id", "label"))
    people = table.text(column) if (column := table.find("annotator")) else pd.Series("", ids.index)
    for line, key, label, person in zip(ids.index, ids, labels, people, strict=True):
        value = as_written(label) if label.strip() else None
        yield Answer(f"{path.name}, row {line}", key.strip(), value, person.strip() or None)
