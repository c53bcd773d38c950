"""One problem of PAN's cross-domain authorship attribution task."""

import json
from pathlib import Path

import pandas as pd

from lightning_imbalance.data.files import read_text
from lightning_imbalance.errors import DataError


def is_pan_problem(path: Path) -> bool:
    """Tell whether a folder is laid out as a PAN problem."""
    return (path / "ground-truth.json").is_file()


def read_pan_problem(folder: Path, encoding: str) -> pd.DataFrame:
    """Read the candidates' known texts for training, and for testing the unknown texts that one of them wrote."""
    files = [(file, file.parent.name, "train") for file in sorted(folder.glob("candidate*/*.txt"))]
    authors = {author for _, author, _ in files}
    truth = folder / "ground-truth.json"
    try:
        answers = {
            item["unknown-text"]: item["true-author"] for item in json.loads(read_text(truth, encoding))["ground_truth"]
        }
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise DataError(f"{truth} is not PAN's ground truth: {error!r}") from None
    files += [(folder / "unknown" / name, author, "test") for name, author in answers.items() if author in authors]
    rows = [
        (read_text(file, encoding), author, split, "", str(file), f"{file.parent.name}/{file.name}")
        for file, author, split in files
    ]
    return pd.DataFrame(rows, columns=["input", "label", "split", "group", "where", "id"])
