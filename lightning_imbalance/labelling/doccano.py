"""JSON Lines as doccano reads and writes it.

doccano's export does not say whether anyone looked at a row. So suggestions go in the metadata, where they cannot
come back as labels, and a sentence without spans has to be marked as such.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_imbalance.data.files import json_records
from lightning_imbalance.labelling.answers import NOTHING, SKIP, Answer
from lightning_imbalance.labelling.items import Form, Item, Task

ADVICE = (
    f"Import it into doccano, with doccano-labels.json as the labels. Use {SKIP} where you cannot say, and when "
    f"tagging mark any word as {NOTHING} if a sentence has no spans. Unzip the export into answers/."
)
SEVERAL = f" Let the project allow several labels, and choose {NOTHING} where none applies."
KEEPS_ITEMS = True
_ARCHIVE_NAME = re.compile(r"(?i)[0-9a-f]{8}-?[0-9a-f]{4}|export|doccano|dataset|archive|download|^all\b|^round-\d")
_TWO_UNITS = re.compile("[\U00010000-\U0010ffff]")


def request_files(name: str, items: list[Item], form: Form) -> dict[str, bytes]:
    """Give the files to label, by name. doccano takes images as files, so each is named by its id."""
    task = form.task
    labels = [{"text": label} for label in [*form.classes, SKIP, *[NOTHING] * (task == "tagging" or form.multi_label)]]
    files = {"doccano-labels.json": json.dumps(labels, ensure_ascii=False).encode()}
    if task == "image":
        return files | {f"{name}/{item.id}{Path(item.input).suffix}": Path(item.input).read_bytes() for item in items}
    lines = (json.dumps(_record(item, task), ensure_ascii=False) + "\n" for item in items)
    return files | {f"{name}.jsonl": "".join(lines).encode()}


def read_answers(path: Path, encoding: str) -> Iterator[Answer]:
    """Read every row, with its label if it has one."""
    for line, record in json_records(path, encoding):
        key = record.get("item_id") or Path(str(record.get("filename", ""))).stem
        yield Answer(f"{path.name}, line {line}", str(key), record.get("label") or record.get("labels") or None)


def is_unzipped_export(folder: str) -> bool:
    """Tell a folder that an export was unzipped into from a person's. doccano names its archives by a UUID."""
    return bool(_ARCHIVE_NAME.search(folder))


def _record(item: Item, task: Task) -> dict[str, Any]:
    record: dict[str, Any] = {"text": item.input, "label": [], "item_id": item.id}
    if task != "tagging":
        return record | {"suggestion": item.suggestion or ""}
    record |= {"post": item.post} if item.post else {}
    if _TWO_UNITS.search(item.input):
        # With a stand-in for each emoji, offsets are the same whether a browser or Python counts them.
        record |= {"text": _TWO_UNITS.sub("□", item.input), "original": item.input}
    return record | {"suggestion": "; ".join(f"{item.input[a:b]} = {kind}" for a, b, kind in item.suggestion or ())}
