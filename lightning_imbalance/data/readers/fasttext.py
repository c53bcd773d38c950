"""fastText's lines, as in ``__label__late The parcel never came``."""

import re
from pathlib import Path

import pandas as pd

from lightning_imbalance.data.limits import split_lines
from lightning_imbalance.data.tables import Table

_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


def is_fasttext(text: str) -> bool:
    """Tell by the first line."""
    return bool(re.match(r"\s*(__label__[^\s,;]+\s|[^\n]*\s__label__\S+[ \t]*(\n|$))", text))


def read_fasttext(text: str, path: Path) -> Table:
    """Give the columns ``text`` and ``label``, which holds lists if any line has several."""
    lines = {number: line for number, line in enumerate(split_lines(text, path), 1) if line.strip()}
    labels = [_LABEL.findall(line) for line in lines.values()]
    cells = {
        "text": [_LABEL.sub("", line).strip() for line in lines.values()],
        "label": labels if max(map(len, labels)) > 1 else ["".join(own) for own in labels],
    }
    return Table(str(path), pd.DataFrame(cells, index=list(lines)))
