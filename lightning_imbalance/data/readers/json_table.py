"""Tables in JSON: an object for each row, or any layout that pandas writes."""

from pathlib import Path
from typing import Any

import pandas as pd

from lightning_imbalance.data.files import json_records
from lightning_imbalance.data.tables import Table

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_json(path: Path, encoding: str) -> Table:
    """Read the rows, each with its line or its place."""
    records = dict(json_records(path, encoding))
    if len(records) == 1 and (cells := _whole_table(*records.values())) is not None:
        return Table(str(path), cells.rename(columns=str).set_axis(range(1, len(cells) + 1)))
    return Table(str(path), pd.DataFrame(list(records.values()), index=list(records), dtype=object))


def _whole_table(document: dict[str, Any]) -> pd.DataFrame | None:
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return pd.DataFrame(document["data"], columns=document["columns"], dtype=object)
    if values and all(isinstance(value, dict) for value in values):
        by_row = all(key.isdigit() for key in document) or len(document) > len(values[0])
        return pd.DataFrame.from_dict(document, orient="index" if by_row else "columns", dtype=object)
    if len(listed := [own for own in values if isinstance(own, list) and own and isinstance(own[0], dict)]) == 1:
        return None if "text" in document else pd.DataFrame(listed[0], dtype=object)
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return pd.DataFrame(document, dtype=object)
    return None
