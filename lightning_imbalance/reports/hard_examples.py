"""The training examples that a prediction history marks as doubtful."""

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_imbalance.functional.history import EMPTY

MOST = 200


def hard_examples(rows: pd.DataFrame, history: Tensor, labels: Tensor, names: list[str]) -> pd.DataFrame:
    """List the examples whose prediction flips most, and those always given one wrong label, often by mislabelling."""
    seen = (history != EMPTY).sum(0)
    flips = ((history[1:] != history[:-1]) & (history[:-1] != EMPTY)).sum(0)
    stuck = (seen >= 2) & (flips == 0) & (history[-1] != labels)
    tables = []
    for kind, strength in (("flips", flips), ("always wrong", seen * stuck)):
        chosen = strength.argsort(descending=True, stable=True)[: min(MOST, int((strength > 0).sum()))]
        given = [
            " → ".join(names[label] for label in column if label != EMPTY) for column in history[:, chosen].T.tolist()
        ]
        table = rows.iloc[np.asarray(chosen)][["id", "input", "label"]]
        tables.append(table.assign(kind=kind, flips=flips[chosen].numpy(), predictions=given))
    return pd.concat(tables)
