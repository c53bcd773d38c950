"""Tokenising, and texts from URLs, Hugging Face data sets and PAN."""

import json
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from lightning_imbalance import ImbalanceError, TextClassifier, TextDataModule
from tests import tiny


def test_batches_are_a_tokenizers_own(encoder):
    from transformers import AutoTokenizer

    data = TextDataModule(tiny.write_table("a.csv", tiny.tickets()), tokenizer=encoder)
    rows, dataset = data.rows[data.rows["split"] == "train"][:9], data.dataset("train")
    batch = dataset.collate([dataset[index] for index in range(9)])
    expected = AutoTokenizer.from_pretrained(encoder)(rows["input"].tolist(), padding=True)
    assert all(batch[name].tolist() == expected[name] for name in ("input_ids", "attention_mask"))
    assert [data.class_names[label] for label in batch["labels"]] == rows["label"].tolist()


def test_text_that_the_tokenizer_cannot_read_names_a_better_encoder(encoder):
    rows = [(f"这家餐厅的菜很好吃{index}", "好坏"[index % 2]) for index in range(20)]
    with pytest.raises(ImbalanceError, match=r"% of the train tokens are unknown.*bert-base-chinese"):
        TextDataModule(tiny.write_table("a.csv", rows), tokenizer=encoder).train_dataloader()


def test_cut_texts_are_counted(encoder, said):
    rows = [(" ".join(["help"] * words), "ab"[words % 2]) for words in range(1, 11)]
    data = TextDataModule(tiny.write_table("a.csv", rows), test_fraction=0, val_fraction=0)
    tiny.trainer(max_steps=1, limit_val_batches=0).fit(TextClassifier(data.class_names, encoder, max_length=9), data)
    assert "Cut 3 of 10 train texts at 9 tokens" in said()


def test_a_hugging_face_data_set():
    import datasets

    Path("hub").mkdir()
    features = datasets.Features(
        {"sentence": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    )
    for split, labels in {"train": [0, 1] * 20, "validation": [0, 1, 1], "test": [-1, -1]}.items():
        columns = {"sentence": [f"{split} {index}" for index in range(len(labels))], "label": labels}
        datasets.Dataset.from_dict(columns, features).to_parquet(f"hub/{split}.parquet")
    data = TextDataModule(dataset="hub", dataset_splits={"train": "train", "test": "validation"})
    assert data.rows["split"].value_counts().to_dict() == {"train": 36, "val": 4, "test": 3}
    assert data.rows[data.rows["split"] == "test"]["label"].tolist() == ["no", "yes", "yes"]
    data = TextDataModule(dataset="hub")
    assert data.class_names == ["no", "yes"] and "test split is unlabelled" in data.notes[0]
    Path("hub/README.md").write_text(
        "---\nconfigs:\n- config_name: two\n  data_files:\n  - {split: train, path: train.parquet}\n"
        "  - {split: test_a, path: test.parquet}\n  - {split: test_b, path: validation.parquet}\n---\n"
    )
    with pytest.raises(ImbalanceError, match=r"'test_a', 'test_b'\. Choose among them"):
        TextDataModule(dataset="hub", dataset_config="two").read_rows()


def test_a_pan_problem():
    files = {f"candidate0000{a}/known0000{n}.txt": f"text {a} {n}" for a in (1, 2) for n in range(7)}
    files |= {f"unknown/unknown0000{n}.txt": f"unknown {n}" for n in (1, 2)}
    truth = [
        {"unknown-text": f"unknown0000{n}.txt", "true-author": a} for n, a in ((1, "candidate00002"), (2, "<UNK>"))
    ]
    for name, text in {**files, "ground-truth.json": json.dumps({"ground_truth": truth})}.items():
        Path("problem", name).parent.mkdir(parents=True, exist_ok=True)
        Path("problem", name).write_text(text)
    rows = TextDataModule("problem", val_fraction=0.286).rows
    assert rows["split"].value_counts().to_dict() == {"train": 10, "val": 4, "test": 1}
    assert rows[rows["split"] == "test"][["input", "label"]].to_numpy().tolist() == [["unknown 1", "candidate00002"]]


@pytest.fixture
def server():
    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, target):
            target.write(source.read(100 if server.cuts_short else -1))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.cuts_short, server.url = False, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_broken_download_is_not_kept_and_a_whole_one_is(server):
    rows = tiny.tickets()
    files = [tiny.write_table("train.csv", rows[:80]), tiny.write_table("test.csv", rows[80:])]

    def read():
        return TextDataModule(server.url, remote_files=[file.name for file in files]).rows

    server.cuts_short = True
    with pytest.raises(ImbalanceError, match=r"Could not download .*train\.csv"):
        read()
    server.cuts_short = False
    assert len(read()) == len(rows)
    files[0].unlink()
    assert len(read()) == len(rows)
    with pytest.raises(ImbalanceError, match="404"):
        TextDataModule(f"{server.url}/train.csv").read_rows()


def test_a_tokenizer_that_does_not_exist():
    data = TextDataModule(tiny.write_table("a.csv", tiny.tickets()), tokenizer="./nowhere")
    with pytest.raises(ImbalanceError, match="Could not load the tokenizer"):
        data.dataset("train")
