"""Writes what ``predict`` found, in the order of the input."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import torch

from lightning_imbalance.data.words import spans_in_text
from lightning_imbalance.reports.spreadsheet import write_csv


def write_predictions(batches: Any, model: Any, datamodule: Any, output: Path | None) -> None:
    """Write to ``output``, or to standard output."""
    inputs = datamodule.inputs
    indices = torch.cat([batch["index"] for batch in batches])
    with nullcontext(sys.stdout) if output is None else output.open("w", encoding="utf-8", newline="") as file:
        if "tags" in batches[0]:
            tags = dict(
                zip(indices.tolist(), (row for batch in batches for row in batch["tags"].tolist()), strict=True)
            )
            _write_lines(_tagged(inputs, tags, model.class_names), file)
            return
        probabilities = torch.cat([batch["probabilities"] for batch in batches])[indices.argsort()].numpy()
        table = pd.DataFrame({datamodule.columns.kind: inputs["input"].astype(str).to_numpy()})
        table["prediction"] = [model.class_names[label] for label in probabilities.argmax(1)]
        table["confidence"] = probabilities.max(1)
        if output is not None and output.suffix == ".jsonl":
            table["probabilities"] = [dict(zip(model.class_names, row, strict=True)) for row in probabilities.tolist()]
            _write_lines(table.to_dict("records"), file)
        else:
            write_csv(
                table.join(pd.DataFrame(probabilities, columns=[f"p({name})" for name in model.class_names])), file
            )


def _tagged(inputs: pd.DataFrame, tags: dict[int, list[int]], names: list[str]) -> Iterator[dict[str, Any]]:
    for index, (text, offsets) in enumerate(zip(inputs["input"], inputs["offsets"], strict=True)):
        spans = spans_in_text([names[tag] for tag in tags[index][: len(offsets)]], offsets)
        found = [{"start": start, "end": end, "label": label, "text": text[start:end]} for start, end, label in spans]
        yield {"text": text, "spans": found}


def _write_lines(records: Iterable[dict[str, Any]], file: TextIO) -> None:
    file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
