"""Writes what is to be labelled, and what has been."""

import json
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from lightning_imbalance.data.files import SPLITS, check_unused
from lightning_imbalance.data.words import tagged_words
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.labelling import doccano, label_studio, sheet
from lightning_imbalance.labelling.ledger import write_atomically
from lightning_imbalance.labelling.project import Project

LabelFormat = Literal["csv", "doccano", "label-studio"]
FORMATS: dict[str, Any] = {"csv": sheet, "doccano": doccano, "label-studio": label_studio}


def write_request(project: Project, label_format: LabelFormat) -> str:
    """Write everything that is pending under the latest round's name, and say what to do with it."""
    pending, tool = project.with_status("pending"), FORMATS[label_format]
    name = f"round-{max(question['round'] for question in project.asked().values())}"
    files = tool.request_files(name, pending, project.task, project.classes())
    for file, content in files.items() if project.ledger.writes else ():
        path = project.folder / file
        if not (file.startswith(name) and path.exists()):  # someone may be working in it
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, content)
    if project.ledger.writes:
        (project.folder / "answers").mkdir(exist_ok=True)
    request = project.folder / next(file for file in files if file.startswith(name)).partition("/")[0]
    return f"{len(pending):,} item(s) wait for labels in {request}. {tool.ADVICE} Then run the same command again."


def export_labelled(project: Project, folder: Path) -> dict[str, int]:
    """Write the labelled items as a folder of JSON Lines splits that ``fit`` reads, and count them."""
    check_unused(folder)
    asked = project.asked()
    records = [
        {**_record(project, asked[key], label), "split": asked[key]["split"]} for key, label in project.labels().items()
    ]
    if not records:
        raise ConfigurationError(f"Nothing in {project.folder} has been labelled yet.")
    folder.mkdir(parents=True, exist_ok=True)
    for split in SPLITS:
        if lines := [json.dumps(record, ensure_ascii=False) + "\n" for record in records if record["split"] == split]:
            (folder / f"{split}.jsonl").write_text("".join(lines), "utf-8")
    return pd.Series([record["split"] for record in records]).value_counts().to_dict()


def _record(project: Project, question: dict[str, Any], label: Any) -> dict[str, Any]:
    record = {"id": question["id"], "path" if project.task == "image" else "text": question["input"]}
    if project.task != "tagging":
        return record | {"label": label, "origins": question["origins"]}
    words, tags = tagged_words(question["input"], label)
    return record | {"tokens": words, "tags": tags, "spans": label, "origins": question["origins"]}
