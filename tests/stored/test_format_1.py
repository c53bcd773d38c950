"""What users stored with commit 13bc09c opens whole today. ``make.py`` says how the files were made."""

import json
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch

import lightning_imbalance as li
from lightning_imbalance.labelling.project import Project
from lightning_imbalance.reports.saved_run import SavedRun
from tests import tiny
from tests.stored.make import ARCHIVE, CPU, FITS, LABELLING, RUNS, STUDY, UsersModel, loaders, raw_inputs

DATA = {"text": "text.csv", "image": "images.npz", "tagging": "tagged.conll"}


@pytest.fixture
def expected():
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall()
    return json.loads(Path("expected.json").read_text())


def run_of(task):
    [folder] = Path("runs", task).iterdir()
    return SavedRun(folder)


def assert_same_records(records, expected):
    assert len(records) == len(expected)
    for record, stored in zip(records, expected, strict=True):
        assert record.keys() == stored.keys()
        for key, value in stored.items():
            assert record[key] == (pytest.approx(value, abs=1e-4) if key in ("confidence", "probabilities") else value)


@pytest.mark.parametrize("moment", ["step", "epoch"])
@pytest.mark.parametrize("name", FITS)
def test_a_checkpoint_of_a_users_model_predicts_the_same_and_resumes(expected, name, moment):
    (make, bias), stored, path = FITS[name], expected["fits"][name], f"{name}-{moment}.ckpt"
    logits = tiny.trainer(callback := make()).predict(model := UsersModel(bias), loaders()[1], ckpt_path=path)
    torch.testing.assert_close(torch.cat(logits), torch.tensor(stored[moment]), atol=1e-4, rtol=0)
    by_hand = model(loaders()[1].dataset.tensors[0]) + getattr(callback, "offsets", 0)
    torch.testing.assert_close(by_hand, torch.tensor(stored[moment]), atol=1e-4, rtol=0)

    done = torch.load(path, weights_only=True)["global_step"]
    trainer = tiny.trainer(make(), max_epochs=4)
    trainer.fit(model := UsersModel(bias), *loaders(), ckpt_path=path)
    assert trainer.global_step == stored["steps"]
    assert model.rows == stored["rows"][done:]


@pytest.mark.parametrize("task", RUNS)
def test_an_export_and_a_checkpoint_predict_the_same(expected, command, task):
    shutil.rmtree("encoder")
    command(f"export --ckpt_path {run_of(task).path}/best.ckpt --output again")
    for path in (f"exports/{task}", run_of(task).path / "best.ckpt", "again"):
        assert_same_records(li.load(path).predict(raw_inputs(task)), expected["predictions"][task])


@pytest.mark.parametrize("task", RUNS)
def test_a_run_scores_the_same_and_resumes(expected, command, task):
    run = run_of(task)
    command(f"test --ckpt_path {run.path}/best.ckpt --data.path {DATA[task]} --output scores.json {CPU}")
    scores = {name: value for name, value in json.loads(Path("scores.json").read_text()).items() if value == value}
    stored = {name: value for name, value in run.results().items() if name.startswith("test/") and value is not None}
    assert {name: scores[name] for name in stored} == pytest.approx(stored, abs=1e-4)
    tested = run.table("test_predictions")["id"]
    command(f"fit --config {run.path}/config.yaml --ckpt_path {run.path}/last.ckpt --trainer.max_epochs 4")
    assert run.epochs().index.tolist() == [0, 1, 2, 3]
    assert run.table("test_predictions")["id"].equals(tested)


def test_a_study_goes_on_and_loses_no_run(expected, command):
    stored = pd.read_csv("study/results.csv")
    checkpoints = {path.read_bytes() for path in Path("study").rglob("best.ckpt")}
    command(STUDY.replace("--seeds 1", "--seeds 1 2"))
    table = pd.read_csv("study/results.csv")
    assert len(table) == 4 and checkpoints < {path.read_bytes() for path in Path("study").rglob("best.ckpt")}
    kept = [SavedRun(Path("study/runs", method, "seed-1.superseded-1")) for method in stored["method"]]
    assert [run.results()["test/loss"] for run in kept] == pytest.approx(stored["test/loss"].tolist())
    assert all(run.is_whole and len(run.epochs()) == 3 for run in kept)


def test_a_run_without_a_saved_split_is_checked_against_its_folder(expected, command, said):
    line = f"test --data.path text.csv {CPU} --ckpt_path"
    tiny.write_table("text.csv", [*tiny.tickets(), ("one more invoice", "billing")])
    with pytest.raises(SystemExit, match="The data has changed since the run"):
        command(f"{line} {run_of('text').path}/best.ckpt")
    command(f"{line} {shutil.copy(run_of('text').path / 'best.ckpt', 'alone.ckpt')}")
    assert "cannot be checked" in said()


def test_a_ledger_keeps_every_label_and_goes_on(expected, command):
    stored, before = expected["ledger"], Path("labels/ledger.jsonl").read_bytes()
    project = Project("labels")
    assert project.labels() == stored["labels"]
    assert [project.verdicts()[stored[status]][0] for status in ("disputed", "skipped")] == ["disputed", "skipped"]
    answers = {item.id: dict(tiny.tickets())[item.input] for item in project.with_status("pending")}
    tiny.write_table("labels/answers/third.csv", answers.items(), ("id", "label"))
    command(LABELLING)
    assert len(answers) == 10 and Project("labels").labels() == stored["labels"] | answers
    assert Path("labels/ledger.jsonl").read_bytes().startswith(before) and Path("labels/round-2.csv").exists()
