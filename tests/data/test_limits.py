"""Input beyond a limit is refused with its cause, and input below one takes little memory."""

import io
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from PIL import Image

import lightning_imbalance as li
from lightning_imbalance.core.targets import MAX_CLASSES
from lightning_imbalance.data import limits
from lightning_imbalance.data.classes import tidy_labels
from lightning_imbalance.data.tokens import encode, tokenizer_for
from tests import tiny


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.conll"])
def test_a_line(name):
    Path(name).write_text("\n\n" + "x" * (limits.MAX_LINE + 1))
    with pytest.raises(li.ImbalanceError, match="line 3: 16,000,001 characters"):
        (li.TaggingDataModule if name.endswith("conll") else li.TextDataModule)(name).read_rows()


def test_a_sentence():
    tiny.write_conll("a.conll", [*tiny.sentences(5), [("the", "O")] * (limits.MAX_SENTENCE + 1)])
    with pytest.raises(li.ImbalanceError, match="a sentence of 100,001 words"):
        li.TaggingDataModule("a.conll").read_rows()


def test_the_classes():
    with pytest.raises(li.ImbalanceError, match="1,000,001 different labels"):
        tidy_labels(pd.Series(np.arange(MAX_CLASSES + 1)), "refuse")


@pytest.mark.parametrize("text", ["[" * 200_000, '{"text": "a", "label": ' + "1" * 9000 + "}"], ids=["deep", "digits"])
def test_json_that_python_gives_up_on(text):
    Path("a.json").write_text(text)
    with pytest.raises(li.ImbalanceError, match=r"a\.json, line 1: JSON that cannot be read"):
        li.TextDataModule("a.json").read_rows()


@pytest.mark.parametrize(("name", "kind"), [("a.npz", li.ImageDataModule), ("a.xlsx", li.TextDataModule)])
def test_an_archive_unpacked(name, kind):
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("train_images.npy", b"")
        archive.filelist[0].file_size = 70 * 2**30
    with pytest.raises(li.ImbalanceError, match="unpacks to 70 GiB"):
        kind(name).read_rows()


def test_an_images_pixels():
    Image.new("1", (20_000, 10_000)).save(encoded := io.BytesIO(), "PNG")
    (tiny.write_class_folders("pets") / "cat/huge.png").write_bytes(encoded.getvalue())
    data = li.ImageDataModule("pets", image_size=8)
    with pytest.raises(li.ImbalanceError, match=r"huge\.png.*200000000 pixels"):
        [data.dataset(split) for split in ("train", "val", "test")]


def test_a_link_that_loops():
    (tiny.write_class_folders("pets") / "cat/all").symlink_to("..")
    with pytest.raises(li.ImbalanceError, match="a second time"):
        li.ImageDataModule("pets").read_rows()


def test_a_stray_cell_in_a_sheets_far_corner():
    book = openpyxl.Workbook()
    for row in [("text", "label"), *tiny.tickets((9, 6, 4)), ("a formula gone wrong", "#N/A")]:
        book.active.append(row)
    book.active["ZZ200000"] = "note"
    book.save("a.xlsx")
    assert list(li.TextDataModule("a.xlsx").read_rows()["input"]) == [text for text, _ in tiny.tickets((9, 6, 4))]


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_tokenizer_is_not_given_what_it_would_cut_off(encoder, side):
    real, given = tokenizer_for(encoder, None), []
    real.truncation_side = side

    def tokenizer(texts, **options):
        given.append(sum(map(len, texts)))
        return real(texts, **options)

    tokenizer.truncation_side = side
    long = "refund " + "please help " * 1000 + "today"
    ids, lengths = encode(tokenizer, [long, "down"] * 1000, limit=16)
    expected = real([long, "down"], truncation=True, max_length=16)["input_ids"]
    assert torch.equal(ids, torch.tensor([*expected[0], *expected[1]] * 1000)) and lengths.tolist() == [16, 3] * 1000
    assert max(given) <= 1_001_600 and sum(given) == 1_604_000
