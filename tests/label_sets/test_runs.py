import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, f1_score

import lightning_imbalance as li
from lightning_imbalance.cli.main import main
from lightning_imbalance.labelling.project import Project
from tests import tiny
from tests.label_sets.toys import tickets, write_tickets

NAMES = list(tiny.TOPICS)


@pytest.fixture
def flags(encoder):
    return (
        f"--model.encoder {encoder} --model.layers 1 --model.learning_rate 5e-3 --data.batch_size 8 "
        f"--trainer.accelerator {tiny.ACCELERATOR} --trainer.precision 32"
    )


def marks(cells):
    return [[name in json.loads(cell) for name in NAMES] for cell in cells]


def test_the_manuals_commands(command, flags):
    page = (tiny.ROOT / "docs/multi-label.md").read_text("utf-8")
    fit, predict = (line.partition(" ")[2] for line in page.splitlines() if line.startswith("lightning-imbalance "))
    tiny.write_table("tickets.csv", [(text, "|".join(own)) for text, own in tickets()])
    command(f"{fit.replace("'", '')} {flags} --model.head_learning_rate 0.05")
    [run] = Path("runs").iterdir()
    results, tested = json.loads((run / "metrics.json").read_text()), pd.read_csv(run / "test_predictions.csv")
    truth, decided = marks(tested["label"]), marks(tested["predictions"])
    assert results["test/macro_f1"] == pytest.approx(f1_score(truth, decided, average="macro"))
    assert results["test/micro_f1"] == pytest.approx(f1_score(truth, decided, average="micro"))
    precision = average_precision_score(truth, tested.filter(like="p("))
    assert results["test/macro_average_precision"] == pytest.approx(precision)
    assert results["test/macro_f1"] > f1_score(truth, np.ones_like(truth), average="macro") + 0.1
    assert pd.read_csv(run / "per_class.csv")["support"].tolist() == np.sum(truth, 0).tolist()

    command(f"test --ckpt_path {run}/best.ckpt --output again.json")
    assert json.loads(Path("again.json").read_text())["test/macro_f1"] == pytest.approx(results["test/macro_f1"])
    texts = [tickets()[int(place.partition(":")[2]) - 2][0] for place in tested["id"]]
    tiny.write_table("new.csv", [[text] for text in texts], ["text"])
    command(predict.replace("runs/<run>", str(run)))
    assert marks(pd.read_csv("labelled.csv")["predictions"]) == decided
    command(f"export --ckpt_path {run}/best.ckpt --output model")
    assert [own["predictions"] for own in li.load("model").predict(texts)] == list(
        map(json.loads, tested["predictions"])
    )


def test_compare(command, flags):
    methods = ["uniform", "sabi", "asymmetric", "distribution-balanced", "frozen+rebalance", "lora", "margin"]
    command(
        f"compare --config text --data.path {write_tickets()} {flags} --trainer.max_epochs 2 --seeds 0 "
        f"--methods {' '.join(methods)}"
    )
    results = pd.read_csv("study/results.csv")
    assert results["method"].tolist() == methods and results["test/micro_f1"].notna().all()
    assert "micro F1" in Path("study/report.html").read_text("utf-8")


def test_chestmnist(command):
    labels = np.random.default_rng(0).random((120, 14)) < 0.2
    np.savez("chest.npz", train_images=tiny.pictures((120,), channels=1)[0], train_labels=labels.astype(np.uint8))
    small = "--model.backbone small --model.image_size 16 --trainer.max_epochs 2 --trainer.accelerator cpu"
    command(f"fit --config chestmnist --config auto --data.path chest.npz {small} --model.pooling own")
    [table] = map(pd.read_csv, Path("runs").glob("*/per_class.csv"))
    assert table["class"][0] == "atelectasis" and len(table) == 14


def test_a_model_of_the_other_kind_is_refused(encoder):
    data = li.TextDataModule(write_tickets())
    with pytest.raises(li.ImbalanceError, match="multi_label=False"):
        tiny.trainer(max_epochs=1).fit(li.TextClassifier(NAMES, encoder), data)
    with pytest.raises(li.ImbalanceError, match="single-label"):
        li.TextClassifier(data.class_names, encoder, loss="class-balanced")


@pytest.mark.parametrize("form", ["csv", "label-studio", "doccano"])
def test_people_choose_several_labels(flags, form):
    truth = dict(tickets())
    Path("pool.txt").write_text("\n".join(truth))
    line = f"fit --config text-pool --config margin --data.path pool.txt --data.classes [{','.join(NAMES)}] {flags}"
    line += f" --data.multi_label true --trainer.max_epochs 1 --trainer.callbacks.label_format {form}"
    main(line.split())
    if form == "csv":
        sheet = pd.read_csv("labels/round-0.csv")
        sheet["label"] = ["; ".join(truth[text]).title() or "(nothing)" for text in sheet["text"]]
        sheet.to_csv("labels/round-0.csv", index=False)
    elif form == "doccano":
        rows = map(json.loads, Path("labels/round-0.jsonl").read_text().splitlines())
        lines = (json.dumps(row | {"label": truth[row["text"]] or ["(nothing)"]}) for row in rows)
        Path("labels/answers/admin.jsonl").write_text("\n".join(lines))
    else:
        assert 'choice="multiple"' in Path("labels/label-studio.xml").read_text()
        tasks = json.loads(Path("labels/round-0.json").read_text())
        for task in tasks:
            own = truth[task["data"]["text"]]
            task["annotations"] = [{"completed_by": 1, "result": [{"value": {"choices": own}}] if own else []}]
        Path("labels/answers/export.json").write_text(json.dumps(tasks))
    main(line.split())
    asked, labels = (project := Project("labels")).asked(), project.labels()
    assert labels == {key: truth[own["input"]] for key, own in asked.items() if own["round"] == 0}
    assert [] in labels.values() and any(own["round"] == 1 for own in asked.values())
    main(["labels", "export", "--output", "labelled"])
    assert li.TextDataModule("labelled").multi_label
