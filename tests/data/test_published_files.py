"""Files in the shapes in which people publish them, through Python and through the command."""

import bz2
import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import lightning_imbalance as li
from lightning_imbalance.cli.main import main
from lightning_imbalance.serving import labelled_file
from tests import tiny

ROWS = tiny.tickets((30, 12, 8))
LINES = [f"{text},{label}" for text, label in ROWS]
TABLE = pd.DataFrame(ROWS, columns=["text", "label"])
WORDS, TAGS = ["we", "saw", "new", "york"], ["O", "O", "B-LOC", "I-LOC"]


def write(name, lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(lines) + "\n", "utf-8")
    return name


def packed(name, module):
    Path(name).write_bytes(module.compress(TABLE.to_csv(index=False).encode()))
    return name


def as_json(**options):
    TABLE.to_json("a.json", **options)
    return "a.json"


def two_sheets():
    with pd.ExcelWriter("a.xlsx") as book:
        TABLE.to_excel(book, sheet_name="January", index=False)
        TABLE[:30].set_axis(["Complaint", "Queue"], axis=1).to_excel(book, sheet_name="2026", index=False)
    return "a.xlsx"


TEXT_FILES = {
    "gzip": lambda: packed("a.csv.gz", gzip),
    "bzip2": lambda: packed("a[1].csv.bz2", bz2),
    "xz": lambda: packed("a.xz", lzma),
    **{own: lambda own=own: as_json(orient=own) for own in ("columns", "index", "split", "table")},
    "indented JSON": lambda: as_json(indent=2),
    "fastText": lambda: write("a.txt", [f"__label__{label} {text}" for text, label in ROWS]),
    "invisible": lambda: write(
        "a.csv", ["text,label", *(line + "\u200b" * (n % 5 == 0) for n, line in enumerate(LINES))]
    ),
    "two sheets": two_sheets,
}


def records(make):
    return write("a.jsonl", [json.dumps(make(n)) for n in range(20)])


def columns(make, name="a.conll", first=()):
    return write(name, [line for n in range(20) for line in [*first, *make([*WORDS, str(n)], [*TAGS, "O"]), ""]])


def numbered(cells):
    def make(words, tags):
        lines = [f"{n}\t{word}\t{cells(tag)}" for n, (word, tag) in enumerate(zip(words, tags, strict=True), 1)]
        return [lines[0], f"2-3\tsawnew\t{cells('_')}", *lines[1:]]

    return columns(make, first=["# sent_id = 1", "# text = we saw new york"])


def word_rows(mark):
    rows = [(n, at, *pair) for n in range(20) for at, pair in enumerate(zip([*WORDS, n], [*TAGS, "O"], strict=True))]
    return write("a.csv", ["Sentence #,Word,POS,Tag", *(f"{mark(n, at)},{word},NN,{tag}" for n, at, word, tag in rows)])


def parquet_lists():
    pd.DataFrame({"tokens": [[*WORDS, str(n)] for n in range(20)], "tags": [[*TAGS, "O"]] * 20}).to_parquet("a.parquet")
    return "a.parquet"


BRACKETS = ["*", "*", "(LOC*", "*)", "*"]
TAGGED_FILES = {
    "doccano": lambda: records(lambda n: {"text": f"we saw new york {n}", "label": [[7, 15, "LOC"]]}),
    "entities": lambda: records(
        lambda n: {"text": f"we saw new york {n}", "entities": [{"start_offset": 7, "end_offset": 15, "label": "LOC"}]}
    ),
    "marks on first words": lambda: word_rows(lambda n, at: "" if at else f"Sentence: {n}"),
    "ids on all words": lambda: word_rows(lambda n, at: n),
    "lists": parquet_lists,
    "tags first": lambda: columns(lambda words, tags: map("\t".join, zip(tags, words, strict=True))),
    "universal NER": lambda: numbered(lambda tag: f"{tag}\t-\t-"),
    "CoNLL-U": lambda: numbered(lambda tag: "_\t" * 7 + f"SpaceAfter=No|NER={tag}"),
    "OntoNotes": lambda: columns(
        lambda words, _: [f"doc 0 {n} {word} NN (TOP* - - - - {BRACKETS[n]} -" for n, word in enumerate(words)]
    ),
}


@pytest.fixture
def fit(command, tasks):
    def run(task, flags):
        command(f"fit --config {task} {tasks[task]} --trainer.max_epochs 1 --trainer.limit_train_batches 1 {flags}")
        return max(Path("runs").iterdir(), key=lambda folder: folder.stat().st_mtime_ns)

    return run


def sizes(run):
    return pd.read_csv(run / "classes.csv", index_col="class", dtype={"class": str}).sum(axis=1).to_dict()


@pytest.mark.parametrize("form", TEXT_FILES)
def test_texts(form, fit):
    rows = li.TextDataModule(path := TEXT_FILES[form]()).rows
    assert list(zip(rows["input"], rows["label"], strict=True)) == ROWS
    assert sizes(fit("text", f"--data.path {path}")) == {"billing": 30, "login": 12, "outage": 8}


@pytest.mark.parametrize("form", TAGGED_FILES)
def test_tagged_sentences(form, fit):
    rows = li.TaggingDataModule(path := TAGGED_FILES[form]()).rows
    assert rows["words"].tolist() == [[*WORDS, str(n)] for n in range(20)]
    assert rows["tags"].tolist() == [[*TAGS, "O"]] * 20 and sizes(fit("tagging", f"--data.path {path}")) == {"LOC": 20}


@pytest.mark.parametrize(
    ("text", "start", "end"), [("我在北京住", 2, 4), ("ไปกรุงเทพวันนี้", 2, 9), ("서울에서 왔다", 0, 2)]
)
def test_a_span_without_spaces_around_it(text, start, end):
    [row] = (
        li.TaggingDataModule(write("a.jsonl", [json.dumps({"text": text, "label": [[start, end, "LOC"]]})]))
        .read_rows()
        .itertuples()
    )
    assert "".join(word for word, tag in zip(row.words, row.tags, strict=True) if tag != "O") == text[start:end]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            ["ref,complaint_body,urgent", *(f"a{n},t {n},{n % 2}" for n in range(9))],
            "'ref', 'complaint_body', 'urgent'.*--data",
        ),
        (["title,review_text,label", *(f"note,{line}" for line in LINES)], "'title', 'review_text' could be the text"),
        (["text,label", *LINES[:20], '"broken,login', *LINES[20:31], '12",login', *LINES[31:]], "lines 22 to 34"),
    ],
    ids=["own header", "two texts", "stray quotes"],
)
def test_what_is_asked_about(fit, lines, message):
    with pytest.raises(li.ImbalanceError, match=message):
        li.TextDataModule(write("a.csv", lines)).read_rows()
    with pytest.raises(SystemExit, match=message):
        fit("text", "--data.path a.csv")


def test_lines_are_counted_past_a_cell_of_several():
    path = write("a.csv", ["text,label", '"one\ntwo, three\nfour",login', *LINES])
    assert li.TextDataModule(path).rows["id"][:2].tolist() == ["a.csv:2", "a.csv:5"]


def test_composed_and_decomposed_accents_are_one_class():
    rows = [(text, ["caf\u00e9", "cafe\u0301", "tea"][n % 3]) for n, (text, _) in enumerate(ROWS)]
    assert li.TextDataModule(tiny.write_table("a.csv", rows)).class_names == ["caf\u00e9", "tea"]


@pytest.mark.parametrize("withheld", [",-1", ",", ""])
def test_an_unlabelled_split_is_no_class(fit, said, withheld):
    write("d/train.csv", ["text,label", *LINES])
    write("d/test.csv", ["text,label" if withheld else "text", *(f"new {n}{withheld}" for n in range(9))])
    write("d/extra.csv", ["text,label"])
    assert li.TextDataModule("d").class_names == list(tiny.TOPICS)
    assert sum(sizes(fit("text", "--data.path d")).values()) == 50
    assert "test split is unlabelled" in said() and "leaves 'extra.csv'" in said()


def test_devel_is_validation():
    for name, count in {"train": 40, "devel": 10, "test": 9}.items():
        Path("d").mkdir(exist_ok=True)
        tiny.write_conll(f"d/{name}.tsv", tiny.sentences(count, count))
    assert li.TaggingDataModule("d").rows["split"].value_counts().to_dict() == {"train": 40, "val": 10, "test": 9}


def test_sheets(fit, said):
    assert sum(sizes(fit("text", f"--data.path {two_sheets()} --data.sheet 2026 --data.header true")).values()) == 30
    assert "reads the sheet '2026' (--data.sheet), and leaves 'January (51 rows)'" in said()


def test_columns_are_joined_and_predict_reads_them_alike(fit, command, said, monkeypatch):
    write("a.csv", ["ticket,subject,body,label", *(f"T{n},help,{line}" for n, line in enumerate(LINES))])
    assert li.TextDataModule("a.csv").rows["input"][0] == ROWS[0][0]
    assert "reads 'body' as the text; 'label' as the label. It leaves 'ticket', 'subject'." in said()
    run = fit("text", "--data.path a.csv --data.text_column [subject,body] --data.id_column ticket")
    write("new.csv", ["body,confidence,ticket,subject", "down,a,T1,we", ",b,T2,", "refund,c,T3,"])
    monkeypatch.setattr(labelled_file, "_ROWS_AT_ONCE", 1)
    table = pd.read_csv(io.StringIO(command(f"predict --ckpt_path {run}/best.ckpt --data.path new.csv --keep_columns")))
    assert table[["id", "text", "input.confidence"]].fillna("").to_numpy().tolist() == [
        ["T1", "we\ndown", "a"],
        ["T2", "", "b"],
        ["T3", "refund", "c"],
    ]
    assert table["prediction"].isna().tolist() == [False, True, False]
    assert [own["prediction"] is None for own in li.load(run / "best.ckpt").predict([" ", "down"])] == [True, False]


def test_predict_never_cuts_a_text_at_its_comma(fit, command):
    texts, run = [f"we saw {n}, again" for n in range(5)], fit("text", "")
    line = f"predict --ckpt_path {run}/best.ckpt --data.path "
    assert pd.read_csv(io.StringIO(command(line + write("a.csv", ["text", *texts]))))["text"].tolist() == texts
    with pytest.raises(SystemExit, match="line 1: cannot tell whether the commas"):
        command(line + write("b.csv", texts))


def save_image(name, pixels):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name)


def test_twelve_bit_scans_fill_the_scale_by_a_rule_that_is_saved(fit):
    for n, pixels in enumerate(np.random.default_rng(0).integers(0, 4096, (20, 16, 16), dtype=np.uint16)):
        save_image(f"scans/{'ab'[n % 2]}/{n}.png", pixels)
    assert li.ImageDataModule("scans", image_size=16).dataset("train")[0]["images"].max() > 250
    predictor = li.load(fit("image", "--data.path scans") / "best.ckpt")
    save_image("dim.png", np.full((16, 16), (predictor.model.white_level + 1) // 2 + 1, np.uint16))
    assert predictor.predict(["dim.png"]) == predictor.predict([np.full((16, 16, 3), 128, np.uint8)])


def test_ids_without_a_suffix(fit):
    for n, pixels in enumerate(tiny.pictures((20,))[0]):
        save_image(f"d/images/part{n % 2}/scan_{n}.jpg", pixels)
    write("d/metadata.csv", ["image_id,dx", *(f"scan_{n},{'ab'[n % 2]}" for n in range(20))])
    flags = "--data.path d/metadata.csv --data.path_column image_id --data.label_column dx"
    assert sizes(fit("image", flags)) == {"a": 10, "b": 10}
    save_image("d/masks/scan_3.png", pixels)
    with pytest.raises(li.ImbalanceError, match="line 5: 'scan_3' could be any of"):
        li.ImageDataModule("d/metadata.csv", path_column="image_id", label_column="dx").read_rows()


def test_identical_images(fit, said):
    for n, pixels in enumerate(tiny.pictures((30,))[0]):
        for split in ("train", "test")[: 1 + (n < 6)]:
            save_image(f"d/{split}/{'ab'[n % 2]}/{split}{n}.png", pixels)
    save_image("d/train/a/also.png", pixels)
    data, run = li.ImageDataModule("d"), fit("image", "--data.path d")
    assert data.rows.groupby("content")["split"].nunique().max() == 1 and "6 test row(s) share their input" in said()
    assert sum(sizes(run).values()) == 31 and len(pd.read_csv(run / "conflicts.csv")) == len(data.conflicts) == 2


def test_a_run_says_little_also_on_a_windows_console(tasks, monkeypatch):
    tiny.write_table("text.csv", [(text, label.replace("login", "登录")) for text, label in ROWS])
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    line = f"fit --config text {tasks['text']} --trainer.max_epochs 1"
    output = tiny.finish(tiny.run_python("-m", "lightning_imbalance", *line.split(), encoding="cp1252"))
    lines = [own for own in output.splitlines() if own.strip() and not own.startswith(("Epoch", "Training"))]
    assert "reads 'text' as the text" in lines[0] and lines[-1].startswith("Results: ") and len(lines) <= 12, output
    monkeypatch.setattr(sys, "stdout", piped := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    main(["predict", "--ckpt_path", str(next(Path("runs").glob("*/best.ckpt"))), "--data.path", "text.csv"])
    assert "p(登录)" in piped.buffer.getvalue().decode()
