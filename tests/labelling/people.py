"""Stand-ins for people: they answer the files from labels that the run never sees."""

import json
from pathlib import Path

import pandas as pd

from lightning_imbalance.data.words import spans_in_text, text_and_offsets
from tests import tiny

TOPICS = dict(tiny.tickets())


def text_and_spans(sentence):
    words, tags = zip(*sentence, strict=True)
    text, offsets = text_and_offsets(words, "words")
    return text, spans_in_text(tags, offsets)


SPANS = dict(map(text_and_spans, tiny.sentences()))


def fill_in_sheet(path, truth=TOPICS, first=None):
    sheet = pd.read_csv(path, dtype=str)
    sheet["label"] = sheet.iloc[:first, 1].map(truth)
    sheet.to_csv(path, index=False)


def annotation(result, person=1, at="2026-01-01T10:00:00.5Z", skipped=False):
    return {"result": result, "completed_by": person, "updated_at": at, "was_cancelled": skipped}


def span_results(text, spans):
    values = [{"start": a, "end": b, "text": text[a:b], "labels": [kind]} for a, b, kind in spans]
    return [{"from_name": "label", "to_name": "item", "type": "labels", "value": value} for value in values]


def export_from_label_studio(request):
    tasks = json.loads(Path(request).read_text())
    for task in tasks:
        task["annotations"] = [annotation(span_results(task["data"]["text"], SPANS[task["data"]["text"]]))]
    (Path(request).parent / "answers" / f"export-{Path(request).name}").write_text(json.dumps(tasks))
