"""The formats, and what becomes of the answers in them."""

import base64
import io
import itertools
import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from lightning_imbalance import ImbalanceError
from lightning_imbalance.labelling.inbox import take_in_files
from lightning_imbalance.labelling.items import items_of
from lightning_imbalance.labelling.outbox import write_request
from lightning_imbalance.labelling.project import Project
from lightning_imbalance.labelling.status import describe
from tests import tiny
from tests.labelling.people import annotation, span_results

TEXTS = ["=SUM(A1) is wrong", "👍🏽 Ann  Lee 在北京", "nothing here", "NA"]
SPANS = [[3, 11, "PER"], [13, 15, "LOC"]]


def asked(task, label_format="csv"):
    project, inputs = Project("labels", task), TEXTS
    project.declare(["PER", "LOC"] if task == "tagging" else ["bug", "R&D <new>", "01"])
    if task == "image":
        inputs = list(map(str, sorted(tiny.write_class_folders("pets").glob("*/*"))[:4]))
    items = list(items_of(task, enumerate(inputs)).values())
    items[1].suggestion = SPANS if task == "tagging" else "R&D <new>"
    project.ask(items, "train", 1)
    write_request(project, label_format)
    return [item.id for item in items]


def take_in():
    messages = take_in_files(Project("labels"), "utf-8")
    return list(Project("labels").verdicts().values()), "\n".join(messages)


def sheet(name, rows, saved_at=None):
    (path := Path("labels/answers", name)).parent.mkdir(exist_ok=True)
    tiny.write_table(path, rows, ("ID", "Label"))
    if saved_at is not None:
        os.utime(path, (saved_at, saved_at))


PENDING, SKIPPED, DISPUTED = ("pending", None), ("skipped", None), ("disputed", None)


def test_an_export_that_came_out_empty_is_mentioned():
    asked("text")
    Path("labels/answers/export.jsonl").touch()
    assert take_in() == ([PENDING] * 4, "answers/export.jsonl holds no answers.")


def test_sentences_keep_their_place_and_duplicates_are_asked_once():
    posts = {"a": "Thanks!  Dr. Lee came at 3.5 p.m. today.\n他走了。好！", "b": " THANKS! "}
    items = list(items_of("tagging", posts.items()).values())
    assert [item.input for item in items] == ["Thanks!", "Dr. Lee came at 3.5 p.m. today.", "他走了。", "好！"]
    assert [origin["post"] for origin in items[0].origins] == ["a", "b"]
    assert all(
        posts[o["post"]][o["start"] : o["end"]].lower() == item.input.lower() for item in items for o in item.origins
    )


def test_a_spreadsheet_round_trip():
    asked("text")
    table = pd.read_csv("labels/round-1.csv", dtype=str, keep_default_na=False)
    assert table["text"].tolist() == [f"'{TEXTS[0]}", *TEXTS[1:]] and table["suggestion"][1] == "R&D <new>"
    assert take_in()[0] == [PENDING] * 4  # a suggestion is not a label
    table.assign(label=[" BUG", "", "(Skip)", 1], annotator="ann").to_excel("labels/round-1.xlsx", index=False)
    verdicts, messages = take_in()
    assert verdicts == [("labelled", "bug"), PENDING, SKIPPED, ("labelled", "01")]
    assert "round-1.xlsx, row 2: read ' BUG' as 'bug'" in messages
    assert all(event["by"] == "ann" and event["at"] > "2025" for event in Project("labels").ledger.of_kind("answer"))


@pytest.mark.parametrize("task", ["text", "image", "tagging"])
def test_label_studio_accepts_the_config_the_tasks_and_the_suggestions(task):
    from label_studio_sdk.label_interface import LabelInterface

    asked(task, "label-studio")
    interface = LabelInterface(Path("labels/label-studio.xml").read_text())
    interface.validate()
    tasks = json.loads(Path("labels/round-1.json").read_text())
    [prediction] = tasks[1]["predictions"]
    assert all(interface.validate_task({"data": own["data"]}) for own in tasks)
    assert interface.validate_prediction(prediction, return_errors=True) == []
    if task == "image":
        assert Image.open(io.BytesIO(base64.b64decode(tasks[0]["data"]["image"].partition(",")[2]))).size == (16, 16)
    shutil.copy("labels/round-1.json", "labels/answers/untouched.json")
    assert take_in()[0] == [PENDING] * 4
    for index, own in {1: annotation(prediction["result"]), 2: annotation([]), 3: annotation([], skipped=True)}.items():
        assert interface.validate_annotation(own)
        tasks[index]["annotations"] = [own]
    Path("labels/answers/export.json").write_text(json.dumps(tasks))
    confirmed = [("labelled", SPANS), ("labelled", [])] if task == "tagging" else [("labelled", "R&D <new>"), PENDING]
    assert take_in()[0] == [PENDING, *confirmed, SKIPPED]


def test_offsets_that_a_browser_counted_are_mended():
    ids = asked("tagging", "label-studio")
    result = span_results(TEXTS[1], SPANS)
    for span in result:
        span["value"].update(start=span["value"]["start"] + 2, end=span["value"]["end"] + 2)  # two emoji come first
    Path("labels/answers/a.json").write_text(
        json.dumps([{"data": {"item_id": ids[1]}, "annotations": [annotation(result)]}])
    )
    assert take_in()[0][1] == ("labelled", SPANS)


def doccano_export(records, labels):
    rows = [
        {"id": n, **record, "label": label, "Comments": []}
        for n, (record, label) in enumerate(zip(records, labels, strict=True))
    ]
    Path("labels/answers/ann.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_doccano_spans():
    asked("tagging", "doccano")
    records = [json.loads(line) for line in Path("labels/round-1.jsonl").read_text().splitlines()]
    assert records[1]["label"] == [] and records[1]["suggestion"] == "Ann  Lee = PER; 北京 = LOC"
    assert records[1]["text"].encode("utf-16-le")[6:22].decode("utf-16-le") == "Ann  Lee"
    doccano_export(records, [[], [[13, 15, "loc"], [4, 12, "PER"]], [[0, 3, "(nothing)"]], [[0, 2, "(skip)"]]])
    verdicts, messages = take_in()
    assert verdicts == [PENDING, ("labelled", SPANS), ("labelled", []), SKIPPED]
    assert "ann.jsonl, line 2: widened 'nn  Lee ' to whole words, 'Ann  Lee'" in messages


@pytest.mark.parametrize("task", ["text", "image"])
def test_doccano_classes(task):
    ids = asked(task, "doccano")
    records = [{"filename": f"{key}.png"} if task == "image" else {"item_id": key} for key in ids]
    assert task == "text" or all(Path("labels/round-1", record["filename"]).exists() for record in records)
    doccano_export(records, [["bug"], [], ["bug", "01"], ["feature"]])
    verdicts, messages = take_in()
    assert verdicts == [("labelled", "bug"), PENDING, PENDING, ("labelled", "feature")]
    assert "line 3: left out, because ['bug', '01'] is not exactly one class" in messages
    assert "'feature' is a new class" in messages and "feature" in Project("labels").classes()


def test_bad_rows_are_reported_and_the_rest_kept():
    ids = asked("tagging", "doccano")
    records = [{"item_id": key} for key in ["i0", *ids]]
    doccano_export(
        records, [[[0, 1, "PER"]], [[0, 99, "PER"]], [[3, 11, "PER"], [8, 15, "LOC"]], ["PER"], [[0, 2, "LOC"]]]
    )
    Path("labels/answers/export.zip").write_bytes(b"PK")
    verdicts, messages = take_in()
    assert (
        verdicts == [PENDING] * 3 + [("labelled", [[0, 2, "LOC"]])] and "Could not read answers/export.zip" in messages
    )
    for cause in (
        "line 1: left out, because no item has the id 'i0'",
        "covers no word",
        "spans overlap",
        "not a list of",
    ):
        assert cause in messages and cause in describe(Project("labels"))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_corrections_and_disagreements_do_not_depend_on_the_order_of_import(order):
    a, b, c, d = asked("text")
    files = [
        ("ann/monday.csv", [(a, "01"), (b, "bug"), (c, "typo"), (d, "(skip)")], 1e9),
        ("ann/friday.csv", [(a, "bug"), (c, "bug")], 1.1e9),
        ("bob.csv", [(a, "bug"), (b, "01"), (d, "01")], 1.2e9),
    ]
    for index in order:
        sheet(*files[index])
        verdicts, _ = take_in()
    assert verdicts == [("labelled", "bug"), DISPUTED, ("labelled", "bug"), ("labelled", "01")]
    assert "ann says bug; bob says 01" in describe(Project("labels")) and "typo" not in Project("labels").classes()
    sheet("decisions/settled.csv", [(b, "01")], 0.9e9)
    assert take_in()[0][1] == ("labelled", "01")


def test_importing_twice_adds_nothing_and_an_edit_is_a_correction():
    a, b, *_ = asked("text")
    sheet("ann.csv", [(a, "bug"), (b, "bug")], 1e9)
    take_in()
    once = Path("labels/ledger.jsonl").read_bytes()
    shutil.copy("labels/answers/ann.csv", "labels/answers/ann (1).csv")
    assert take_in()[1] == "" and Path("labels/ledger.jsonl").read_bytes() == once
    for label, saved_at in (("01", 1.1e9), ("bug", 1.2e9)):
        sheet("ann.csv", [(a, label), (b, "bug")], saved_at)
        assert take_in()[0][:2] == [("labelled", label), ("labelled", "bug")]
    assert len(list(Project("labels").ledger.of_kind("answer"))) == 4


def test_a_second_run_is_kept_out():
    asked("text")
    first, second = Project("labels"), Project("labels")
    with first.ledger.locked(), pytest.raises(ImbalanceError, match="Another run is using"):
        second.declare(["other"])
    first.declare(["more"])
    with pytest.raises(ImbalanceError, match="changed by another run"):
        second.declare(["other"])


def test_a_damaged_or_later_ledger_is_refused_and_left_alone():
    asked("text")
    ledger = Path("labels/ledger.jsonl")
    whole = ledger.read_text()
    for text, message in (
        (whole + "{", "line 7: invalid JSON"),
        (whole.replace('"format": 1', '"format": 2'), "later version"),
    ):
        ledger.write_text(text)
        with pytest.raises(ImbalanceError, match=message):
            Project("labels")
        assert ledger.read_text() == text


KILLED = """
import os, shutil, signal, sys
from lightning_imbalance.labelling.inbox import take_in_files
from lightning_imbalance.labelling.project import Project

def die_at(count):
    def trace(frame, event, arg):
        nonlocal count
        if frame.f_code.co_filename.endswith("ledger.py"):
            if (count := count - 1) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace
    sys.settrace(trace)

for moment in range(1, 1000):
    project = Project(shutil.copytree("labels", f"killed/{moment}"))
    if not (child := os.fork()):
        project.ledger.of_kind = lambda kind: [e for e in project.ledger.events if e.get("event") == kind]
        die_at(moment)
        take_in_files(project, "utf-8")
        os._exit(0)
    if os.waitpid(child, 0)[1] == 0:
        break
"""


def test_a_kill_at_any_line_of_a_write_loses_and_doubles_nothing():
    sheet("ann.csv", [(key, "bug") for key in asked("text")])
    tiny.finish(tiny.run_python("-c", KILLED))
    found = set()
    for folder in Path("killed").iterdir():
        found.add(len(Project(folder).labels()))
        take_in_files(Project(folder), "utf-8")
        assert len(Project(folder).labels()) == len(list(Project(folder).ledger.of_kind("answer"))) == 4
    assert found == {0, 4} and len(list(Path("killed").iterdir())) > 30
