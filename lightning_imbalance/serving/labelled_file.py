"""Writes the predictions for a whole file, some rows at a time."""

import json
from collections.abc import Mapping
from typing import TextIO

import pandas as pd
from tqdm.auto import tqdm

from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.data.columns import OTHER_COLUMN
from lightning_imbalance.reports.spreadsheet import write_csv
from lightning_imbalance.serving.predictor import Predictor

_ROWS_AT_ONCE = 4096


def write_predictions(
    predictor: Predictor, data: SplitDataModule, file: TextIO, as_json: bool, prior: Mapping[str, float] | None
) -> None:
    """Write a row for each of ``data.inputs``, as CSV or JSON Lines."""
    data.serve(predictor.model)
    everything, kind = data.inputs, data.columns.kind  # type: ignore[attr-defined]
    with tqdm(desc="Predicting", total=len(everything), leave=False, delay=5, disable=None) as progress:
        for start in range(0, len(everything), _ROWS_AT_ONCE):
            rows = data.inputs = everything[start : start + _ROWS_AT_ONCE].reset_index(drop=True)
            given = rows.filter(regex=f"^(id$|input$|{OTHER_COLUMN})").rename(columns={"input": kind})
            if as_json:
                found = predictor.records(data, prior)
                pairs = zip(_renamed(given, [*found[0]]).to_dict("records"), found, strict=True)
                file.writelines(json.dumps(own | result, ensure_ascii=False) + "\n" for own, result in pairs)
            else:
                table = predictor.table(data, prior)
                write_csv(_renamed(given, list(table)).join(table), file, header=not start)
            progress.update(len(rows))
    data.inputs = everything


def _renamed(given: pd.DataFrame, results: list[str]) -> pd.DataFrame:
    """Give the input's other columns their own names, unless those are taken."""
    taken = {*given, *results}
    return given.rename(columns=lambda name: name if (own := name.removeprefix(OTHER_COLUMN)) in taken else own)
