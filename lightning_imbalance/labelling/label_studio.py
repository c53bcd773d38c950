"""Label Studio's tasks, labelling config and JSON export."""

import base64
import io
import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from lightning_imbalance.data.files import json_records
from lightning_imbalance.data.readers.image_files import upright_rgb
from lightning_imbalance.data.tables import cell_text
from lightning_imbalance.errors import DataError
from lightning_imbalance.labelling.answers import SKIP, Answer
from lightning_imbalance.labelling.items import Form, Item, Task
from lightning_imbalance.labelling.ledger import timestamp

ADVICE = "Import it into a Label Studio project set up with label-studio.xml. Put the JSON export into answers/."
SEVERAL = " Submit an item without a choice where no label applies."
KEEPS_ITEMS = True
_LARGEST_SIDE = 768


def request_files(name: str, items: list[Item], form: Form) -> dict[str, bytes]:
    """Give the files to label, by name. Suggestions are predictions, which count only once someone submits them."""
    return {
        "label-studio.xml": config_of(form),
        f"{name}.json": json.dumps(tasks_of(items, form), ensure_ascii=False, indent=1).encode(),
    }


def tasks_of(items: list[Item], form: Form) -> list[dict[str, Any]]:
    """Give each item as a task to import."""
    return [
        {"data": {**_shown(item, form.task), "item_id": item.id}, "predictions": _predictions(item, form.task)}
        for item in items
    ]


def read_answers(path: Path, encoding: str, form: Form) -> Iterator[Answer]:
    """Read every submitted or skipped annotation, and note each task that the export holds."""
    for position, record in json_records(path, encoding):
        number = record.get("id")
        where = f"{path.name}, task {f'at position {position}' if number is None else number}"
        try:
            key, text = str(record["data"].get("item_id")), record["data"].get("text")
            where += "" if text is None else f" ({text[:40]!r})"
            answers = [_answer(where, key, annotation, form.task) for annotation in record.get("annotations") or ()]
            if "annotations" in record:  # a request, as we wrote it, has none
                answers.append(Answer(where, key, None, None, _time_of(record)))
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise DataError(f"{where} is not in Label Studio's JSON format (not JSON-MIN): {error!r}") from None
        may_be_empty = form.task == "tagging" or form.multi_label
        yield from (replace(answer, task=number) for answer in answers if answer.value != [] or may_be_empty)


def _time_of(record: dict[str, Any]) -> str | None:
    moment = record.get("updated_at") or record.get("created_at")
    return None if moment is None else timestamp(datetime.fromisoformat(moment))


def _answer(where: str, key: str, annotation: dict[str, Any], task: Task) -> Answer:
    values = [result["value"] for result in annotation["result"] if "value" in result]
    value: Any = [choice for result in values for choice in result.get("choices", ())]
    if task == "tagging":
        value = [
            (span["start"], span["end"], kind, span.get("text")) for span in values for kind in span.get("labels", ())
        ]
    person = annotation.get("completed_by")
    person = person.get("id") if isinstance(person, dict) else person
    by = None if person is None else f"Label Studio user {cell_text(person)}"
    return Answer(where, key, SKIP if annotation.get("was_cancelled") else value, by, _time_of(annotation))


def config_of(form: Form) -> bytes:
    """Give the project's labelling config."""
    view, task = ElementTree.Element("View"), form.task
    shown, control, option = ("Image" if task == "image" else "Text"), "Choices", "Choice"
    if task == "tagging":
        control, option = "Labels", "Label"
    ElementTree.SubElement(view, shown, name="item", value=f"${shown.lower()}")
    options = ElementTree.SubElement(view, control, name="label", toName="item")
    if form.multi_label:
        options.set("choice", "multiple")
    for name in form.classes:
        # In a value, Label Studio reads "$5" as a field of the task. An alias is what it exports, as it stands.
        ElementTree.SubElement(
            options, option, {"value": name.replace("$", "＄"), **({"alias": name} if "$" in name else {})}
        )
    if task == "tagging":
        ElementTree.SubElement(
            ElementTree.SubElement(view, "View", style="opacity: 0.6"), "Text", name="post", value="$post"
        )
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode").encode() + b"\n"


def _shown(item: Item, task: Task) -> dict[str, str]:
    if task != "image":
        return {"text": item.input} | ({"post": item.post} if task == "tagging" else {})
    # Within the task, an image needs no storage to be set up.
    image = upright_rgb(item.input, _LARGEST_SIDE)
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    image.save(encoded := io.BytesIO(), "JPEG", quality=92)
    return {"image": "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()}


def _predictions(item: Item, task: Task) -> list[dict[str, Any]]:
    if not item.suggestion:
        return []
    kind = "choices"
    values: list[dict[str, Any]] = [
        {"choices": [item.suggestion] if isinstance(item.suggestion, str) else item.suggestion}
    ]
    if task == "tagging":
        kind = "labels"
        values = [{"start": a, "end": b, "text": item.input[a:b], "labels": [label]} for a, b, label in item.suggestion]
    result = [{"from_name": "label", "to_name": "item", "type": kind, "value": value} for value in values]
    score = {} if item.confidence is None else {"score": item.confidence}
    return [{"model_version": "lightning-imbalance", "result": result, **score}]
