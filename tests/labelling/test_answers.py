"""The formats, and what becomes of the answers in them."""

import base64
import io
import itertools
import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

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
        if frame.f_code.co_filename.endswith(("ledger.py", "atomic.py")):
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


def choice(name):
    return [{"from_name": "label", "to_name": "item", "type": "choices", "value": {"choices": [name]}}]


def export(name, *tasks, at="2026-01-02T10:00:00Z"):
    """Each task is its number, its item's id and its annotations."""
    records = [
        {"id": number, "data": {"item_id": key, "text": "some text"}, "annotations": list(own), "updated_at": at}
        for number, key, *own in tasks
    ]
    Path("labels/answers", name).write_text(json.dumps(records))


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_skip_never_replaces_a_label(together, order):
    key = asked("text", "label-studio")[0]
    copies = [(1, key, annotation(choice("bug"))), (5, key, annotation([], at="2026-01-01T11:00:00Z", skipped=True))]
    for number, tasks in enumerate([copies[::order]] if together else [[own] for own in copies[::order]]):
        export(f"{number}.json", *tasks)
        verdicts, _ = take_in()
    assert verdicts[0] == ("labelled", "bug")


@pytest.mark.parametrize(("label_format", "suffix"), [("label-studio", "json"), ("doccano", "jsonl")])
def test_a_tools_project_never_gets_an_item_twice(label_format, suffix):
    first, project = asked("text", label_format), Project("labels")
    assert "do not import it again" in write_request(project, label_format)
    project.ask(list(items_of("text", [(9, "a new one")]).values()), "train", 2)
    advice, second = write_request(project, label_format), Path(f"labels/round-2.{suffix}").read_text()
    assert "a new one" in second and not any(key in second for key in first)
    assert advice.startswith("1 item(s) wait") and "4 item(s) of earlier rounds still wait" in advice


@pytest.mark.parametrize("task", ["text", "tagging"])
def test_a_dollar_in_a_class_name_reaches_label_studio_as_an_alias(task):
    from label_studio_sdk.label_interface import LabelInterface

    key, project = asked(task, "label-studio")[2], Project("labels")
    project.declare(["under $5", "under $50"])
    write_request(project, "label-studio")
    LabelInterface(config := Path("labels/label-studio.xml").read_text()).validate()
    options = [own.attrib for own in ElementTree.fromstring(config)[1]]
    assert not any("$" in own["value"] for own in options)
    assert {own.get("alias", own["value"]) for own in options} == set(project.classes())
    for number, (name, expected) in enumerate({"under undefined": "pending", "under $50": "labelled"}.items()):
        result = choice(name) if task == "text" else span_results(TEXTS[2], [(0, 7, name)])
        export(f"{number}.json", (1, key, annotation(result)))
        assert take_in()[0][2][0] == expected
    assert (
        Project("labels").class_counts("train") == {"under $50": 1} and Project("labels").classes() == project.classes()
    )


def test_an_annotation_that_is_deleted_or_cleared_is_taken_back():
    a, b, c, d = asked("text", "label-studio")
    bug, other = annotation(choice("bug")), annotation(choice("01"), person=2)
    export("monday.json", (1, a, bug, other), (2, b, bug), (3, c, bug), (4, d, bug))
    assert take_in()[0][0] == DISPUTED
    export("older.json", (1, a), (2, b), at="2025-12-31T10:00:00Z")
    assert take_in()[0][:2] == [DISPUTED, ("labelled", "bug")]
    export("tuesday.json", (1, a, bug), (2, b, annotation([])), (7, c))  # another copy of c, and nothing of d
    verdicts, messages = take_in()
    assert verdicts == [("labelled", "bug"), PENDING, ("labelled", "bug"), ("labelled", "bug")]
    assert "took back 2" in messages and "wait for a decision" not in describe(Project("labels"))


def test_a_cell_that_is_cleared_is_taken_back_from_that_sheet_alone():
    a, b, *_ = asked("text")
    sheet("ann/round-1.csv", [(a, "bug"), (b, "bug")], 1e9)
    sheet("bob/round-1.csv", [(a, "01"), (b, "")], 1.1e9)
    assert take_in()[0][:2] == [DISPUTED, ("labelled", "bug")]
    sheet("bob/round-1.csv", [(a, ""), (b, "")], 1.2e9)
    assert take_in()[0][:2] == [("labelled", "bug")] * 2


def test_an_error_names_its_task_and_goes_once_it_is_mended():
    key = asked("text", "label-studio")[0]
    export("monday.json", (41, key, annotation([*choice("bug"), *choice("01")])))
    assert "monday.json, task 41 ('some text'): left out" in take_in()[1] and "task 41" in describe(Project("labels"))
    export("tuesday.json", (41, key, annotation(choice("bug"), at="2026-01-02T09:00:00Z")))
    assert take_in()[0][0] == ("labelled", "bug") and "could not be used" not in describe(Project("labels"))


def test_a_tools_csv_export_gets_one_hint():
    ids = asked("text", "label-studio")
    rows = [(7, 1, number, key, "bug") for number, key in enumerate(ids)]
    tiny.write_table("labels/answers/export.csv", rows, ("annotation_id", "annotator", "id", "item_id", "label"))
    verdicts, messages = take_in()
    assert verdicts == [PENDING] * 4 and "Export as JSON" in messages and "\n" not in messages


def test_the_folder_of_an_unzipped_export_is_no_person():
    ids = asked("text", "doccano")
    folders = {"0b9c1f6e-2d3a-4c58-9a11-7e5f0c2d4b66": [["bug"], ["bug"]], "export (1)": [["01"], []]}
    for day, (folder, labels) in enumerate(folders.items(), 1):
        doccano_export([{"item_id": key} for key in ids[:2]], labels)
        Path("labels/answers", folder).mkdir()
        os.utime(Path("labels/answers/ann.jsonl").rename(Path("labels/answers", folder, "ann.jsonl")), (day * 1e9,) * 2)
        verdicts, _ = take_in()
    assert verdicts[:2] == [("labelled", "01"), PENDING] and list(Project("labels").latest_answers()[ids[0]]) == ["ann"]
