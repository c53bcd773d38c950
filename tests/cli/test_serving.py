"""Operating points, per-example predictions, and exports."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics as sklearn

import lightning_imbalance as li
from lightning_imbalance.data.words import spans_in_text, text_and_offsets
from lightning_imbalance.reports.saved_run import SavedRun
from tests import tiny
from tests.cli.test_commands import metrics, only_run

SERVE = """
import json, socket, sys
import lightning.pytorch, lightning_imbalance

def refuse(*args, **kwargs):
    raise AssertionError("an export needs neither the network nor a Trainer")

socket.socket.connect = lightning.pytorch.Trainer.__init__ = refuse
inputs = json.load(open("inputs.json"))
json.dump({task: lightning_imbalance.load(task).predict(inputs[task]) for task in inputs}, open("served.json", "w"))
"""


def test_a_fresh_process_reproduces_the_tests_predictions_from_an_export(command, tasks, encoder):
    shutil.copytree(encoder, "copy")
    tested, inputs = {}, {}
    for task, method in {"text": "logit-adjust", "image": "wsfsa", "tagging": "ws"}.items():
        own = "" if task == "image" else "--model.encoder copy"
        command(f"fit --config {task} --config {method} {tasks[task]} {own} --trainer.precision bf16-mixed")
        command(f"export --ckpt_path {only_run()}/best.ckpt --output {task}")
        tested[task] = SavedRun(only_run()).table("test_predictions")
        shutil.rmtree("runs")
    shutil.rmtree("copy")
    texts = dict(enumerate((text for text, _ in tiny.tickets()), 2))
    inputs["text"] = [texts[int(name.removeprefix("text.csv:"))] for name in tested["text"]["id"]]
    inputs |= {"image": tested["image"]["id"].tolist(), "tagging": tested["tagging"]["words"].str.split().tolist()}
    Path("inputs.json").write_text(json.dumps(inputs))
    tiny.finish(tiny.run_python("-c", SERVE))
    served = json.loads(Path("served.json").read_text())
    for task in ("text", "image"):
        assert [record["prediction"] for record in served[task]] == tested[task]["prediction"].tolist()
        expected = tested[task].filter(like="p(").to_numpy()
        assert np.allclose([list(record["probabilities"].values()) for record in served[task]], expected, atol=1e-5)
    for record, words, tags in zip(served["tagging"], inputs["tagging"], tested["tagging"]["prediction"], strict=True):
        expected = spans_in_text(tags.split(), text_and_offsets(words, "words")[1])
        assert [(span["start"], span["end"], span["label"]) for span in record["spans"]] == expected
    assert any(record["spans"] for record in served["tagging"])
    assert {path.name for path in Path("text").iterdir()} == {"model.json", "model.safetensors", "encoder"}


@pytest.fixture
def scans():
    """Two classes that overlap, and a patient for every two scans."""
    rng, rows = np.random.default_rng(0), []
    for index, label in enumerate(["healthy"] * 160 + ["ill"] * 60):
        scan = Image.new("L", (8, 8), int(np.clip(rng.normal(100 + 35 * (label == "ill"), 25), 0, 255)))
        scan.putpixel((0, 0), index)  # identical images would be kept in one split
        scan.save(f"{index}.png")
        rows.append((f"scan {index}", f"{index}.png", label, index // 2))
    tiny.write_table("scans.csv", rows, ("id", "path", "label", "patient"))
    data = "--data.path scans.csv --data.group_column patient --data.val_fraction 0.3"
    model = "--model.backbone small --model.image_size 8 --trainer.max_epochs 4"
    return f"fit --config image --config oversample {data} {model}"


def test_an_operating_point_is_met_on_validation_and_saved(command, scans):
    command(f"{scans} --model.positive_class ill --model.target.sensitivity 0.9")
    results, table = metrics(only_run()), SavedRun(only_run()).table("test_predictions")
    assert results["val/sensitivity"] >= 0.9 and "too few positives (14)" in results["notes"][0]
    is_ill, called = table["label"] == "ill", table["prediction"] == "ill"
    assert called.equals(table["p(ill)"] > results["test/threshold"])
    assert results["test/sensitivity"] == pytest.approx(sklearn.recall_score(is_ill, called))
    assert results["test/auprc"] == pytest.approx(sklearn.average_precision_score(is_ill, table["p(ill)"]))
    low, high = results["intervals"]["test/specificity"]
    assert low < results["test/specificity"] < high
    assert table["group"].tolist() == [str(int(name.split()[1]) // 2) for name in table["id"]]

    line = f"predict --ckpt_path {only_run()}/best.ckpt --data.path scans.csv"
    natural, rare = (
        pd.read_csv(io.StringIO(command(line + prior))) for prior in ("", " --prior.ill 0.01 --prior.healthy 0.99")
    )
    assert natural["p(ill)"].mean() == pytest.approx(60 / 220, abs=0.08)  # though half of the draws were ill
    assert (rare["p(ill)"] < natural["p(ill)"]).all() and rare["prediction"].equals(natural["prediction"])
    assert natural["prediction"][table["id"].str[5:].astype(int)].tolist() == table["prediction"].tolist()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.target.sensitivity 0.9", "a `positive_class`"),
        ("--model.positive_class sick", "'healthy', 'ill'"),
        ("--model.positive_class ill --model.target.recall 0.9", "not recall"),
        (
            "--model.positive_class ill --model.target.precision 0.9 --data.test_path well.csv",
            "test split has no positives",
        ),
    ],
)
def test_operating_points_that_are_refused(command, scans, flags, message):
    pd.read_csv("scans.csv")[:9].to_csv("well.csv", index=False)
    with pytest.raises(SystemExit, match=message):
        command(f"{scans} {flags}")


def test_serving_images_from_memory_and_bad_exports(command, tasks):
    command(f"fit --config image {tasks['image']}")
    predictor, paths = li.load(only_run() / "best.ckpt"), sorted(Path("pets").glob("*/1*.png"))
    images = list(map(Image.open, paths))
    assert predictor.predict(paths) == predictor.predict(images) == predictor.predict(list(map(np.asarray, images)))
    with pytest.raises(li.ImbalanceError, match="share for each class"):
        predictor.predict(paths, prior={"cat": 1})
    with pytest.raises(li.ImbalanceError, match="not an empty folder"):
        li.export(predictor.model, "pets")
    li.export(predictor.model, "model")
    description = json.loads(Path("model/model.json").read_text())
    assert (description["format"], description["class_names"]) == (2, ["cat", "dog", "owl"])
    Path("model/model.safetensors").write_bytes(b"cut")
    with pytest.raises(li.ImbalanceError, match="not a whole export"):
        li.load("model")
    Path("model/model.json").write_text(json.dumps({**description, "format": 3}))
    with pytest.raises(li.ImbalanceError, match="later version"):
        li.load("model")
