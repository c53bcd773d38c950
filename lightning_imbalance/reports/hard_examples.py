"""The training examples that a prediction history marks as doubtful."""

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_imbalance.data.label_sets import sets_of_table, written
from lightning_imbalance.functional.history import EMPTY
from lightning_imbalance.functional.label_sets import unpack_sets

MOST = 200


def hard_examples(rows: pd.DataFrame, history: Tensor, labels: Tensor, names: list[str]) -> pd.DataFrame:
    """List the examples whose prediction flips most, and those always given one wrong label, often by mislabelling."""
    are_sets = history.ndim == 3
    history, labels = history.reshape(*history.shape[:2], -1), labels.reshape(len(labels), -1)
    is_filled = history[..., 0] != EMPTY
    seen = is_filled.sum(0)
    flips = ((history[1:] != history[:-1]).any(2) & is_filled[:-1]).sum(0)
    stuck = (seen >= 2) & (flips == 0) & (history[-1] != labels).any(1)

    def spelt(slots: Tensor) -> list[str]:
        if are_sets:
            return list(map(written, sets_of_table(unpack_sets(slots, len(names)).numpy(), names)))
        return [names[label] for label in slots[:, 0].tolist()]

    tables = []
    for kind, strength in (("flips", flips), ("always wrong", seen * stuck)):
        chosen = strength.argsort(descending=True, stable=True)[: min(MOST, int((strength > 0).sum()))]
        given = [" → ".join(spelt(history[is_filled[:, row], row])) for row in chosen]
        table = rows.iloc[np.asarray(chosen)][["id", "input", "label"]]
        tables.append(table.assign(kind=kind, flips=flips[chosen].numpy(), predictions=given))
    return pd.concat(tables)
