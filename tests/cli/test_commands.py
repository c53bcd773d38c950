import csv
import io
import json
import shutil
import struct
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image

from tests import tiny


def only_run():
    [folder] = Path("runs").iterdir()
    return folder


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_the_demo_leaves_warmup_and_fills_its_folder(command):
    command("fit --config digits --config sabi")
    folder = only_run()
    assert {"config.yaml", "best.ckpt", "last.ckpt", "metrics.csv", "per_class.csv"} < {
        f.name for f in folder.iterdir()
    }
    results, logged = metrics(folder), pd.read_csv(folder / "metrics.csv")
    assert results["test/balanced_accuracy"] > 0.8 and results["after_warmup"] is True
    assert results["val/balanced_accuracy"] == pytest.approx(logged["val/balanced_accuracy"].max())
    assert torch.load(folder / "last.ckpt", weights_only=True)["epoch"] == 14
    assert {"sampling/pressure", "sampling/gini", "draws/9"} < set(logged)


@pytest.mark.parametrize(("task", "score"), [("text", "macro_f1"), ("image", "loss"), ("tagging", "span_f1")])
def test_a_run_can_be_scored_again_and_repeated(command, tasks, task, score):
    command(f"fit --config {task} --config ws {tasks[task]}")
    folder, cpu = only_run(), "--trainer.accelerator cpu --trainer.precision 32"
    for subcommand, split, config in (("test", "test", ""), ("validate", "val", f"--config {folder}/config.yaml")):
        command(f"{subcommand} {config} --ckpt_path {folder}/best.ckpt --output {split}.json {cpu}")
        name = f"{split}/{score}"
        assert json.loads(Path(f"{split}.json").read_text())[name] == pytest.approx(metrics(folder)[name])
    command(f"fit --config {folder}/config.yaml")
    [again] = set(Path("runs").iterdir()) - {folder}
    assert metrics(again)["test/loss"] == metrics(folder)["test/loss"]


def test_a_resumed_run_carries_on_in_its_folder(command, tasks):
    command(f"fit --config image --config sabi {tasks['image']}")
    folder = only_run()
    assert metrics(folder)["after_warmup"] is False
    first_log = (folder / "metrics.csv").read_text()
    command(f"fit --config {folder}/config.yaml --ckpt_path {folder}/last.ckpt --trainer.max_epochs 4")
    assert only_run() == folder and (folder / "metrics.csv").read_text() == first_log
    assert pd.read_csv(folder / "resumed-1/metrics.csv")["epoch"].min() == 2


def test_predicting_texts_needs_only_the_checkpoint(command, tasks, encoder):
    shutil.copytree(encoder, "copy")
    command(f"fit --config text {tasks['text']} --model.encoder copy --trainer.max_epochs 6")
    shutil.move(only_run() / "best.ckpt", "model.ckpt")
    shutil.rmtree("copy")
    Path("text.csv").unlink()
    texts = ["my password, please 2501", "the invoice is very very 7001", "=1+1", "NA"]
    Path("lines.txt").write_text("\n".join(texts))
    tiny.write_table("new.csv", enumerate(texts), ("id", "Text"))
    printed = list(csv.DictReader(io.StringIO(command("predict --ckpt_path model.ckpt --data.path lines.txt"))))
    assert [row["text"] for row in printed] == [*texts[:2], "'=1+1", "NA"]
    assert [row["prediction"] for row in printed[:2]] == ["login", "billing"]
    assert sum(float(printed[0][f"p({name})"]) for name in tiny.TOPICS) == pytest.approx(1, abs=1e-4)
    command("predict --ckpt_path model.ckpt --data.path new.csv --output out.jsonl")
    records = pd.read_json("out.jsonl", lines=True, dtype=False)
    assert records["text"].tolist() == texts and records["id"].tolist() == ["0", "1", "2", "3"]
    assert records["confidence"].tolist() == pytest.approx([float(row["confidence"]) for row in printed], abs=1e-4)
    tiny.write_table("checked.csv", [(texts[0], "login"), (texts[1], "login")])
    command("test --ckpt_path model.ckpt --data.test_path checked.csv --output scores.json")
    assert json.loads(Path("scores.json").read_text())["test/accuracy"] == 0.5
    with pytest.raises(SystemExit, match=r"new\.csv exists"):
        command("predict --ckpt_path model.ckpt --data.path new.csv --output new.csv")


def test_predicting_and_inspecting_images(command, tasks):
    command(f"fit --config image --config wsfsa {tasks['image']} --trainer.max_epochs 12 --model.learning_rate 0.01")
    checkpoint = f"--ckpt_path {only_run()}/last.ckpt"
    table = pd.read_csv(io.StringIO(command(f"predict {checkpoint} --data.path pets")))
    assert len(table) == 36 and (table["prediction"] == table["path"].map(lambda p: Path(p).parent.name)).mean() > 0.9
    cost = json.loads(command(f"inspect {checkpoint} --output maps.png"))
    assert cost["parameters"] == metrics(only_run())["parameters"] and Image.open("maps.png").width > 500


def test_tagging_raw_text_gives_character_offsets(command, tasks):
    command(f"fit --config tagging {tasks['tagging']} --trainer.max_epochs 5")
    texts = ["7 👍 we  saw Bob Lee in  New York today", "", "1 we saw Ann today " * 30]
    Path("raw.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    output = command(f"predict --ckpt_path {only_run()}/last.ckpt --data.path raw.jsonl")
    first, empty, long = (json.loads(line)["spans"] for line in output.splitlines())
    assert [(texts[0][span["start"] : span["end"]], span["label"]) for span in first][-2:] == [
        ("Bob Lee", "PER"),
        ("New York", "LOC"),
    ]
    assert empty == [] and [span["text"] for span in long] == ["Ann"] * 30


def test_the_word_rule_is_saved_with_the_model(command, tasks):
    tiny.write_conll("tagged.conll", [[*((digit, "O") for digit in str(n)), ("北", "B-LOC")] for n in range(30)])
    command(f"fit --config tagging {tasks['tagging']}")
    assert torch.load(only_run() / "best.ckpt", weights_only=True)["hyper_parameters"]["word_rule"] == "characters"


def test_an_active_run_reports_its_rounds(command, tasks):
    command(f"fit --config tagging --config ddsud {tasks['tagging']} --trainer.callbacks.step 0.1")
    rounds = pd.read_csv(only_run() / "rounds.csv")
    assert list(rounds.columns[:3]) == ["round", "labelled_examples", "labelled_tokens"]
    assert rounds["labelled_examples"].tolist() == [4, 13, 21]
    for name in ("test/span_f1", "val/span_f1"):
        assert rounds[name].iloc[-1] == pytest.approx(metrics(only_run())[name], abs=1e-5)


def wandb_records(path):
    """Read an offline run's log: LevelDB's block format, after a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, record = path.read_bytes(), 7, b""
    while position < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, position)
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        if (left_in_block := -position % 32768) < 7:
            position += left_in_block
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(record)
            record = b""


def test_wandb_gets_the_curves_tables_and_plots(command, tasks):
    command(f"fit --config image --config sabi --config wandb {tasks['image']} --trainer.max_epochs 3")
    [log], logged = only_run().glob("wandb/offline-run-*/*.wandb"), {}
    for item in (item for record in wandb_records(log) for item in record.history.item):
        logged.setdefault(item.key or ".".join(item.nested_key), []).append(json.loads(item.value_json))
    local = pd.read_csv(only_run() / "metrics.csv")
    for name in ("sampling/uncertainty", "sampling/pressure", "sampling/gini", "sampling/warmup_epochs", "draws/owl"):
        assert logged[name] == pytest.approx(local[name].dropna().tolist())
    [table] = (json.loads(path.read_text()) for path in log.parent.glob("files/media/table/test/per_class*"))
    table, expected = pd.DataFrame(table["data"], columns=table["columns"]), pd.read_csv(only_run() / "per_class.csv")
    assert table["class"].tolist() == ["cat", "dog", "owl"]
    assert table["sensitivity"].tolist() == pytest.approx(expected["sensitivity"].tolist(), abs=1e-5)
    assert any(name.startswith("test/f1_by_class") for name in logged)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit", "No task was given"),
        ("fit --config sabbi", "Did you mean 'sabi'"),
        ("fit --config text", "--data.path"),
        ("fit --config text --data.path missing.csv", "missing.csv does not exist"),
        ("fit --config digits --data.colour red", "colour"),
        ("fit --config digits --model.loss hinge", "`loss` must be one of"),
        ("fit --config digits --trainer.devices 0", "Trainer's settings"),
        ("fit --config digits --config sabi --config ws", "both set the sampling weights"),
        ("fit --config digits --config sabi --trainer.callbacks.window 1", "`window` must be 2 or more"),
        ("fit --config digits --monitor val/nothing", "val/nothing"),
        ("test", "--ckpt_path"),
        ("predict --ckpt_path junk.ckpt", "not a checkpoint that can be loaded"),
    ],
)
def test_a_mistake_ends_in_one_message(command, line, message):
    Path("junk.ckpt").write_text("junk")
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}"):
        command(line)


def test_wandb_without_a_key_stops_instead_of_waiting(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name, value in {"WANDB_MODE": "online", "WANDB_BASE_URL": "http://127.0.0.1:9", "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    process = tiny.run_python("-m", "lightning_imbalance", "fit", "--config", "digits", "--config", "wandb")
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 1 and "error: Weights & Biases has no API key" in output and "Traceback" not in output
