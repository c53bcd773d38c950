"""Tables of predictions."""

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_imbalance.data.label_sets import sets_of_table, written
from lightning_imbalance.data.words import spans_of

MOST_PROBABILITIES = 1000
"""With more classes than this, a table leaves out the column that each would have."""


def class_table(classes: Tensor, probabilities: Tensor, names: list[str]) -> pd.DataFrame:
    """Give each example's ``prediction`` and its ``confidence``, or its ``predictions``; and each ``p(<class>)``."""
    if classes.ndim == 2:
        table = pd.DataFrame({"predictions": list(map(written, sets_of_table(classes.numpy(), names)))})
    else:
        confidence = probabilities.gather(1, classes[:, None])[:, 0].numpy()
        table = pd.DataFrame({"prediction": np.array(names, dtype=object)[classes.numpy()], "confidence": confidence})
    if len(names) > MOST_PROBABILITIES:
        return table
    return table.join(pd.DataFrame(probabilities.numpy(), columns=[f"p({name})" for name in names]))


def evaluated_table(rows: pd.DataFrame, outputs: dict[str, Tensor], names: list[str]) -> pd.DataFrame:
    """Put what a module gave for each example of a split beside that example's id, group and label."""
    rows = rows.iloc[outputs["position"].numpy()].reset_index(drop=True)
    if "tags" not in outputs:
        table = class_table(outputs["classes"], outputs["probabilities"], names)
        raw = {name: outputs[name].numpy() * 1 for name in ("raw_confidence", "raw_is_right") if name in outputs}
        return rows[["id", "group", "label"]].assign(**raw).join(table)
    records = []
    for words, tags, found in zip(rows["words"], rows["tags"], outputs["tags"].tolist(), strict=True):
        predicted = [names[tag] for tag in found[: len(words)]]
        scored = [None if truth is None else tag for truth, tag in zip(tags, predicted, strict=True)]
        true_spans, spans = set(spans_of(tags)), set(spans_of(scored))
        texts = (" ".join(cell or "?" for cell in cells) for cells in (words, tags, predicted))
        records.append((*texts, len(true_spans), len(spans), len(true_spans & spans)))
    columns = ["words", "label", "prediction", "true_spans", "predicted_spans", "matched_spans"]
    return rows[["id", "group"]].join(pd.DataFrame(records, columns=columns))
