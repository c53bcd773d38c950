"""Writes what is to be labelled, and what has been."""

import json
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from lightning_imbalance.atomic import drafted, write_whole
from lightning_imbalance.data.files import SPLITS, check_unused
from lightning_imbalance.data.words import tagged_words
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.labelling import doccano, label_studio, sheet
from lightning_imbalance.labelling.project import Project

LabelFormat = Literal["csv", "doccano", "label-studio"]
FORMATS: dict[str, Any] = {"csv": sheet, "doccano": doccano, "label-studio": label_studio}


def write_request(project: Project, label_format: LabelFormat) -> str:
    """Write what is pending under the latest round's name, and say what to do with it."""
    asked, pending, tool = project.asked(), project.with_status("pending"), FORMATS[label_format]
    number = max(question["round"] for question in asked.values())
    # A tool's project still has the items of earlier rounds, and must not get them twice.
    items = [item for item in pending if asked[item.id]["round"] == number or not tool.KEEPS_ITEMS]
    earlier = f"{len(pending) - len(items):,} item(s) of earlier rounds still wait in your project. " * (
        items != pending
    )
    if not items:
        return f"{earlier}Put a new export into answers/, then run the same command again."
    files = tool.request_files(name := f"round-{number}", items, project.form)
    request = project.folder / next(file for file in files if file.startswith(name)).partition("/")[0]
    once = " If it is in your project already, do not import it again." * (tool.KEEPS_ITEMS and request.exists())
    for file, content in files.items() if project.ledger.writes else ():
        if not (file.startswith(name) and (project.folder / file).exists()):  # someone may be working in it
            write_whole(project.folder / file, content)
    if project.ledger.writes:
        (project.folder / "answers").mkdir(exist_ok=True)
    several = tool.SEVERAL * project.multi_label
    advice = f"{tool.ADVICE}{several}{once} {earlier}Then run the same command again."
    return f"{len(items):,} item(s) wait for labels in {request}. {advice}"


def export_labelled(project: Project, folder: Path) -> dict[str, int]:
    """Write the labelled items as a folder of JSON Lines splits that ``fit`` reads, and count them."""
    check_unused(folder)
    asked = project.asked()
    records = [
        {**_record(project, asked[key], label), "split": asked[key]["split"]} for key, label in project.labels().items()
    ]
    if not records:
        raise ConfigurationError(f"Nothing in {project.folder} has been labelled yet.")
    with drafted(folder) as draft:
        draft.mkdir()
        for split in SPLITS:
            if lines := [json.dumps(own, ensure_ascii=False) + "\n" for own in records if own["split"] == split]:
                (draft / f"{split}.jsonl").write_text("".join(lines), "utf-8")
    return pd.Series([record["split"] for record in records]).value_counts().to_dict()


def _record(project: Project, question: dict[str, Any], label: Any) -> dict[str, Any]:
    record = {"id": question["id"], "path" if project.task == "image" else "text": question["input"]}
    if project.task != "tagging":
        return record | {"label": label, "origins": question["origins"]}
    words, tags = tagged_words(question["input"], label)
    return record | {"tokens": words, "tags": tags, "spans": label, "origins": question["origins"]}
