"""A table as people really save it reads like a clean one, or is refused with the cause."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest

from lightning_imbalance import ImbalanceError, TextDataModule
from tests import tiny

AWKWARD = [("NA", "login"), ("null", "None"), ('say "hi", then; go', "None"), ("007", "None"), ("café 北京", "login")]
ROWS = [*tiny.tickets((9, 6, 4)), *AWKWARD]


def read(path, **options):
    return [tuple(row) for row in TextDataModule(path, **options).read_rows()[["input", "label"]].to_numpy()]


def edited(change, name="a.csv", encoding="utf-8", **options):
    path = tiny.write_table(name, ROWS, lineterminator="\n", **options)
    path.write_bytes(change(path.read_text("utf-8")).encode(encoding))
    return path


def unquoted_tsv(rows, name="a.tsv"):
    Path(name).write_text("".join("\t".join(row) + "\n" for row in rows), "utf-8")
    return name


def through_pandas(name, method, **options):
    getattr(pd.DataFrame(ROWS, columns=["text", "label"]), method)(name, **options)
    return name


def after_a_sheet_of_notes():
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame(["Exported today"]).to_excel(book, sheet_name="Notes", index=False, header=False)
        through_pandas(book, "to_excel", index=False)
    return "a.xlsx"


FORMS = {
    "xlsx with notes": after_a_sheet_of_notes,
    "csv": lambda: tiny.write_table("a.csv", ROWS),
    "semicolons": lambda: tiny.write_table("a.csv", ROWS, delimiter=";"),
    "quoted tsv": lambda: tiny.write_table("a.tsv", ROWS, delimiter="\t"),
    "all quoted": lambda: tiny.write_table("a.csv", ROWS, quoting=csv.QUOTE_ALL),
    "no header, label first": lambda: unquoted_tsv([row[::-1] for row in ROWS], "T"),
    "no header, label last": lambda: unquoted_tsv(ROWS),
    "header in capitals": lambda: tiny.write_table("a.csv", ROWS, header=(" Text", "LABEL ")),
    "other known names": lambda: tiny.write_table("a.csv", ROWS, header=("Message", "Category")),
    "one known name": lambda: tiny.write_table("a.csv", ROWS, header=("ticket", "label")),
    "byte-order mark": lambda: edited(str, encoding="utf-8-sig"),
    "old Mac line ends": lambda: edited(lambda text: text.replace("\n", "\r")),
    "title rows": lambda: edited(lambda text: "Text\nExported today,\n\n" + text),
    "empty rows": lambda: edited(lambda text: text.replace("\n", "\n,\n\n", 3)),
    "empty last column": lambda: edited(lambda text: text.replace("\n", ",\n")),
    "pandas index": lambda: through_pandas("a.csv", "to_csv"),
    "json lines": lambda: through_pandas("a.jsonl", "to_json", orient="records", lines=True),
    "json list": lambda: through_pandas("a.json", "to_json", orient="records", indent=1),
    "parquet": lambda: through_pandas("a.parquet", "to_parquet"),
    "xlsx": lambda: through_pandas("a.xlsx", "to_excel", index=False, startrow=2, startcol=1),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_table(form):
    assert read(FORMS[form]()) == ROWS


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16"])
def test_another_encoding_has_to_be_named(encoding):
    path = edited(str, encoding=encoding)
    with pytest.raises(ImbalanceError, match=r"a\.csv cannot be read as utf-8.*--data\.encoding"):
        read(path)
    assert read(path, encoding=encoding) == ROWS


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("order", [1, -1])
def test_quoted_line_breaks(delimiter, order):
    rows = [*ROWS[:4], ("first line\n\nsecond, line", "login"), *ROWS[4:]]
    path = tiny.write_table("a.txt", [row[::order] for row in rows], ("text", "label")[::order], delimiter=delimiter)
    assert read(path) == rows


@pytest.mark.parametrize("order", [1, -1])
def test_stray_quotes_in_a_tsv_swallow_nothing(order):
    rows = [*ROWS[:4], ('"an open quote', "login"), ('"quoted" and more', "login"), ('a 5"', "login"), *ROWS[4:]]
    assert read(unquoted_tsv([row[::order] for row in rows])) == rows


def test_a_label_that_is_also_a_column_name_is_no_header():
    rows = [(text, {"billing": "question", "login": "review"}.get(label, "comment")) for text, label in ROWS]
    assert read(unquoted_tsv(rows)) == rows


def test_an_unknown_header_is_never_taken_for_a_row():
    path = tiny.write_table("a.csv", ROWS, header=("Beschreibung", "Art"))
    with pytest.raises(ImbalanceError, match=r"a\.csv:1.*header"):
        read(path)
    assert read(path, header=True) == read(path, text_column="beschreibung", label_column="Art") == ROWS


def test_rows_without_a_label_are_counted(said):
    assert read(tiny.write_table("a.csv", [("lost", " "), *ROWS, ("", "login"), ("also lost",)])) == ROWS
    assert "2 row(s) with no label, on lines 2, 28" in said() and "1 row(s) with no text" in said()


def test_typed_labels_become_names():
    records = [{"text": f"t{index}", "label": label} for index, label in enumerate([10, 9.0, None, 10, "9"])]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert TextDataModule("a.jsonl").class_names == ["9", "10"]


@pytest.mark.parametrize(("usual", "odd"), [("Spam", "spam "), ("Spam", "Ｓpam."), ("1", "01"), ("1", "1.0")])
def test_similar_labels_are_neither_merged_nor_split_without_a_word(usual, odd):
    path = tiny.write_table("a.csv", [(f"text {i}", label) for i, label in enumerate([usual, usual, odd, "2", "2"])])
    with pytest.raises(ImbalanceError, match="differ only in case"):
        read(path)
    assert [label for _, label in read(path, similar_labels="merge")][:3] == [usual] * 3
    assert [label for _, label in read(path, similar_labels="keep")][2] == odd.strip()


def test_ratings_become_two_classes():
    path = unquoted_tsv([(f"query {index}", rating) for index, rating in enumerate(["1.0", "0.8", "0.6", "0.0"])])
    assert [label for _, label in read(path, label_threshold=0.8)] == ["0.8 or more"] * 2 + ["below 0.8"] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "holds no rows"),
        ("a.csv", "text,label\n", "holds no rows"),
        ("a.csv", "text,label\na,x\nb,x\n", "two classes or more"),
        ("a.csv", "text,label\na,x\nb, with comma,y\nc,y\n", "line 3: 3 cells where 2"),
        ("a.csv", 'text,label\na,x\nb,y\n"open,y\nc,y\n', "line 4"),
        ("a.csv", "text,label,Label\na,x,x\n", "more than one column named 'label'"),
        ("a.csv", "title,body,label\na,b,x\nc,d,y\n", "'body', 'title' could be the text"),
        ("a.csv", "text,owner,queue\na,b,x\nc,d,y\n", "--data.label_column"),
        ("a.csv", "text,ticket\n" + "".join(f"t{i},{i}\n" for i in range(30)), "looks like ids"),
        ("a.csv", "text,label,split\na,x,train\nb,y,later\n", "must say train, val or test"),
        ("a.jsonl", '{"text": "a", "label": "x"}\n{"text": \n', "line 2: invalid JSON"),
        ("a.jsonl", '{"text": "a", "label": [["x"], "y"]}\n', "list of names"),
        ("a.parquet", "not parquet", "not a readable parquet"),
        ("a.xlsx", "not a workbook", "not a readable xlsx"),
    ],
)
def test_refusals(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(ImbalanceError, match=message):
        read(name)
