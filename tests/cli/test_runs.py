"""A saved run never loses or mixes data."""

import errno
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback

import lightning_imbalance as li
from benchmarks import kills
from lightning_imbalance.atomic import write_whole
from lightning_imbalance.cli.class_names import names_as_text
from lightning_imbalance.labelling.project import Project
from tests import tiny
from tests.cli.test_commands import metrics, only_run

CPU = "--trainer.accelerator cpu --trainer.precision 32"
DIGITS = f"--config digits {CPU} --model.schedule constant --model.lr_warmup 0"


def scored(command, folder, flags=""):
    command(f"test --ckpt_path {folder}/best.ckpt --output scores.json --overwrite {CPU} {flags}")
    return json.loads(Path("scores.json").read_text())["test/loss"]


def resume(command, folder, epochs):
    command(f"fit --config {folder}/config.yaml --ckpt_path {folder}/last.ckpt --trainer.max_epochs {epochs}")


def weights(path):
    return {name: value.tolist() for name, value in torch.load(path, weights_only=True)["state_dict"].items()}


def rows_of(folder):
    """The lines of text.csv that were tested, and the others."""
    tested = {int(name.split(":")[1]) - 2 for name in pd.read_csv(folder / "test_predictions.csv")["id"]}
    return ([row for place, row in enumerate(tiny.tickets()) if (place in tested) == own] for own in (True, False))


def test_the_split_holds_when_rows_are_added_reordered_or_changed(command, tasks, said):
    command(f"fit --config text {tasks['text']}")
    folder, rows = only_run(), [*tiny.tickets(), ("a new text", "billing"), ("a new class", "spam")]
    tested, others = rows_of(folder)
    tiny.write_table("text.csv", random.Random(0).sample(rows, len(rows)))
    assert scored(command, folder) == pytest.approx(metrics(folder)["test/loss"], rel=1e-5)
    assert "2 row(s) are new or have a new input, and are left out" in said()
    resume(command, folder, 3)
    assert metrics(folder)["train_counts"].keys() == tiny.TOPICS.keys()

    relabelled = (tested[0][0], "login" if tested[0][1] != "login" else "outage")
    tiny.write_table("text.csv", [*others, relabelled, *tested[2:]])
    tiny.write_table("only.csv", [relabelled, *tested[2:]])
    assert scored(command, folder) == pytest.approx(scored(command, folder, "--data.test_path only.csv"), rel=1e-5)
    assert "1 test row(s) are gone or have a new input; 1 test row(s) have a new label" in said()


def test_a_training_row_is_never_scored(command, tasks, said):
    command(f"fit --config text {tasks['text']}")
    tested, others = rows_of(folder := only_run())
    train = li.TextDataModule("text.csv").rows.query("split == 'train'")
    tiny.write_table("mixed.csv", [*tested, *zip(train["input"].str.upper()[:9], train["label"], strict=False)])
    assert scored(command, folder, "--data.test_path mixed.csv") == pytest.approx(
        metrics(folder)["test/loss"], rel=1e-5
    )
    assert "Left out 9 of the rows to score, because the model was trained on them" in said()
    tiny.write_table("other.csv", [(f"{text} today", label) for text, label in others])
    with pytest.raises(SystemExit, match=r"None of the run's rows.*--data.test_path"):
        scored(command, folder, "--data.path other.csv")


@pytest.mark.parametrize("task", ["image", "tagging"])
def test_images_and_sentences_are_known_by_their_content_too(command, tasks, task):
    command(f"fit --config {task} {tasks[task]}")
    if task == "image":
        for path in list(Path("pets").glob("*/*.png")):
            path.rename(path.with_stem(path.stem[::-1] + "x"))
    else:
        tiny.write_conll("tagged.conll", [*tiny.sentences(5, seed=3), *reversed(tiny.sentences())])
    assert scored(command, only_run()) == pytest.approx(metrics(only_run())["test/loss"], rel=1e-4)


@pytest.mark.parametrize("change", [lambda text, label: (f"{text} today", label), lambda text, label: (text, "login")])
def test_changed_training_data_is_not_resumed_on(command, tasks, change):
    command(f"fit --config text --config uniform {tasks['text']}")
    tiny.write_table("text.csv", [*(change(*row) for row in tiny.tickets()[:30]), *tiny.tickets()[30:]])
    with pytest.raises(SystemExit, match=r"The data has changed since the checkpoint.*train row"):
        resume(command, only_run(), 3)


@pytest.mark.parametrize("method", ["uniform", "focal", "balanced-softmax", "logit-adjust", "wsfsa"])
def test_every_recipe_resumes_exactly(command, method):
    for root, epochs in (("unbroken", 2), ("runs", 1)):
        flags = f"--trainer.max_epochs {epochs} --trainer.default_root_dir {root}"
        command(f"fit {DIGITS} --config {method} --model.crop 0.8 {flags}")
    resume(command, only_run(), 2)
    assert weights(only_run() / "last.ckpt") == weights(*Path("unbroken").glob("*/last.ckpt"))


class Scripted(Callback):
    """Logs a given score and loss at each validation."""

    def __init__(self, scores: list[float], losses: list[float]):
        self.scores, self.losses = scores, losses

    def on_validation_end(self, trainer, module):
        own = {"val/own": self.scores[trainer.current_epoch], "val/loss": self.losses[trainer.current_epoch]}
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in own.items()})


def scripted(scores, losses):
    settings = json.dumps({"class_path": f"{__name__}.Scripted", "init_args": {"scores": scores, "losses": losses}})
    own = f"--trainer.callbacks+={settings.replace(' ', '')}"
    return f"fit {DIGITS} --monitor val/own --trainer.limit_train_batches 1 {own}"


def test_a_tie_goes_to_the_lower_validation_loss(command):
    command(f"{scripted([1.0, 1, 1, 0.9], [0.5, 0.2, 0.3, 0.1])} --trainer.max_epochs 4")
    assert metrics(only_run())["best_epoch"] == 1


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_moved_run_keeps_its_better_checkpoint(command, relocate):
    command(f"{scripted([0.1, 0.9, 0.2, 0.3, 0.95], [1.0] * 5)} --trainer.max_epochs 3")
    relocate(original := only_run(), moved := Path("moved"))
    for epochs, best in ((3, 1), (4, 1), (5, 4)):
        resume(command, moved, epochs)
        assert metrics(moved)["best_epoch"] == torch.load(moved / "best.ckpt")["epoch"] == best
    assert not original.exists() or torch.load(original / "best.ckpt")["epoch"] == 1


def test_a_run_that_had_stopped_early_does_not_go_on(command):
    command(f"{scripted([0.5, 0.4, 0.3, 0.9], [1.0] * 4)} --trainer.max_epochs 4 --patience 2")
    resume(command, only_run(), 4)
    assert metrics(only_run())["best_epoch"] == 0


def test_a_score_names_the_classes_that_it_knows_nothing_about(command, tasks, said):
    tiny.write_table("text.csv", tiny.tickets((40, 20, 1)))
    command(f"fit --config text {tasks['text']}")
    assert metrics(only_run())["absent_classes"] == {"val": ["outage"], "test": ["outage"]}
    scored(command, only_run())
    assert said().count("The test scores say nothing about 'outage'") == 2


class Signals(Callback):
    def __init__(self, number: int, step: int = 7):
        self.number, self.step = number, step

    def on_after_backward(self, trainer, module):
        if trainer.global_step == self.step and not Path("signalled").exists():
            Path("signalled").touch()
            os.kill(os.getpid(), self.number)


def signalled(number):
    settings = f'{{"class_path":"{__name__}.Signals","init_args":{{"number":{number:d}}}}}'
    return f"fit {DIGITS} --config sabi --trainer.max_epochs 3 --trainer.callbacks+={settings}"


def test_sigterm_saves_and_is_no_success(command):
    with pytest.raises(SystemExit) as stop:
        command(signalled(signal.SIGTERM))
    assert stop.value.code == 143 and torch.load(only_run() / "last.ckpt")["global_step"] == 8
    resume(command, only_run(), 3)
    command(f"{signalled(signal.SIGTERM)} --trainer.default_root_dir unbroken")
    assert weights(only_run() / "last.ckpt") == weights(*Path("unbroken").glob("*/last.ckpt"))


def test_a_requeued_slurm_job_goes_on_in_its_own_folder(command, monkeypatch):
    """The stand-in for scontrol ends the job, as SLURM does when it requeues one."""
    write_whole("bin/scontrol", f'#!/bin/sh\necho "$@" > requeued\nkill -TERM {os.getpid()}\n')
    Path("bin/scontrol").chmod(0o755)
    job = {"JOB_ID": "77", "JOB_NAME": "train", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    with monkeypatch.context() as patch:
        for name, value in job.items():
            patch.setenv(f"SLURM_{name}", value)
        patch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
        with pytest.raises(SystemExit, match="143"):
            command(signalled(signal.SIGUSR1))
        assert Path("requeued").read_text() == "requeue 77\n"
        patch.setenv("SLURM_RESTART_COUNT", "1")
        command(signalled(signal.SIGUSR1))
    command(f"{signalled(signal.SIGUSR1)} --trainer.default_root_dir unbroken")
    assert "job77" in only_run().name and (only_run() / "resumed-1").exists()
    assert weights(only_run() / "last.ckpt") == weights(*Path("unbroken").glob("*/last.ckpt"))


@pytest.fixture
def full_disk():
    """Gives a function after whose call no file may grow beyond a size."""
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or limits[0], limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    "line",
    [
        "fit --config {run}/config.yaml --ckpt_path {run}/last.ckpt --trainer.max_epochs 3",
        "predict --ckpt_path {run}/best.ckpt --data.path many.npz --output out.csv",
        "predict --ckpt_path {run}/best.ckpt --data.path many.npz --output kept.jsonl --overwrite",
        "export --ckpt_path {run}/best.ckpt --output model",
    ],
    ids=["checkpoint", "csv", "jsonl", "export"],
)
def test_a_full_disk_leaves_every_file_as_it_was(command, tasks, full_disk, line):
    command(f"fit --config image {tasks['image']}")
    images, labels = tiny.pictures((900, 900))
    np.savez("many.npz", train_images=images, train_labels=labels)
    Path("kept.jsonl").write_text("{}\n")

    def files():
        return {
            path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and "resumed-1" not in path.parts
        }

    before = files()
    full_disk(50_000)
    try:
        with pytest.raises(SystemExit, match=os.strerror(errno.EFBIG)):
            command(line.format(run=only_run()))
    finally:
        full_disk(None)
    assert files() == before and not Path("model").exists()


@pytest.mark.parametrize(
    ("name", "finished"),
    [
        ("last.ckpt", False),
        ("best.ckpt", False),
        ("metrics.csv", False),
        ("metrics.json", True),
        ("per_class.csv", True),
    ],
)
def test_compare_redoes_a_damaged_run(command, name, finished):
    command(line := f"compare {DIGITS} --methods uniform --seeds 40 --trainer.max_epochs 1")
    expected, folder = pd.read_csv("study/results.csv")["test/loss"], Path("study/runs/uniform/seed-40")
    if not finished:
        (folder / "metrics.json").unlink()
    (folder / name).write_bytes(b"")
    command(line)
    assert pd.read_csv("study/results.csv")["test/loss"].equals(expected)
    assert folder.with_name("seed-40.damaged-1").exists() == (name != "metrics.csv")


def test_compare_does_not_reuse_a_run_of_other_source_code(command, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("own_model.py").write_text(
        "import lightning_imbalance as li\nfrom own_settings import RATE\nclass Own(li.ImageClassifier): pass\n"
    )
    Path("own_settings.py").write_text("RATE = 1\n")
    Path("own.yaml").write_text("extends: digits\nmodel: {class_path: own_model.Own, prior_init_args: keep}\n")
    line, redone = f"compare --config own.yaml {CPU} --methods uniform --seeds 1 --trainer.max_epochs 1", []
    for change in ("", "", "RATE = 2\n"):
        with Path("own_settings.py").open("a") as file:
            file.write(change)
        command(line)
        redone.append(Path("study/runs/uniform/seed-1.superseded-1").exists())
    assert redone == [False, False, True]
    del sys.modules["own_model"], sys.modules["own_settings"]


@pytest.mark.parametrize("name", ["fit rebalance", "compare"])
def test_a_killed_command_restarts_to_the_unbroken_result(name, tmp_path):
    assert [is_same for is_same, _ in kills.trials(name, 2, random.Random(0), tmp_path)] == [True, True]


@pytest.mark.parametrize("names", [["007", "yes"], ["1.50", "null"]], ids=str)
@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_class_name_is_text_for_every_flag(command, tasks, names, in_a_file):
    listed = f"[{','.join(names)}]"
    Path("pool.txt").write_text("\n".join(text for text, _ in tiny.tickets()))
    Path("classes.yaml").write_text(f"data:\n  init_args:\n    classes: {listed}\n")
    given = "--config classes.yaml" if in_a_file else f"--data.classes {listed}"
    command(f"fit --config text-pool --config margin {tasks['text']} --data.path pool.txt {given}")
    assert sorted(Project("labels").classes()) == names
    shutil.rmtree("runs")
    tiny.write_table("text.csv", [(text, names[label == "login"]) for text, label in tiny.tickets()])
    Path("positive.yaml").write_text(f"model:\n  positive_class: {names[0]}\n")
    given = "--config positive.yaml" if in_a_file else f"--model.positive_class {names[0]}"
    command(f"fit --config text {tasks['text']} {given} --trainer.max_epochs 1")
    resume(command, only_run(), 2)
    assert metrics(only_run())["positive_class"] == names[0]
    prior = f"--prior={{{names[0]}:1,{names[1]}:0}}".replace(":", ": ") if in_a_file else f"--prior.{names[0]}=1"
    assert json.loads(names_as_text([prior, f"--prior.{names[1]}", "0"])[0].partition("=")[2]) == {
        names[0]: 1,
        names[1]: 0,
    }
    printed = command(
        f"predict --ckpt_path {only_run()}/best.ckpt --data.path pool.txt --prior.{names[0]} 1 --prior.{names[1]} 0"
    )
    assert printed.splitlines()[1].endswith(",1,0")
