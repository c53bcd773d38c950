"""Makes ``format-1.tar.xz``: one of everything that users can have stored with commit 13bc09c.

Run it on that commit's code, and never on today's:

    git worktree add ../release 13bc09c
    PYTHONPATH=../release python tests/stored/make.py
"""

import contextlib
import csv
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_imbalance as li
from lightning_imbalance.cli.main import main
from tests import tiny

ARCHIVE = Path(__file__).absolute().with_name("format-1.tar.xz")
CPU = "--trainer.accelerator cpu --trainer.precision 32"
QUICK = f"{CPU} --trainer.max_epochs 3 --data.batch_size 8"
ENCODER = f"--model.encoder encoder --model.layers 1 --model.learning_rate 5e-3 {QUICK}"
RUNS = {
    "text": f"--config text --config rebalance --data.path text.csv {ENCODER}",
    "image": "--config image --config wsfsa-bias --data.path images.npz --model.backbone small --model.image_size 8 "
    f"--model.attention_options.hidden 4 {QUICK}",
    "tagging": f"--config tagging --config sabi --config tuned-crf --data.path tagged.conll {ENCODER}",
}
STUDY = f"compare --config text --data.path text.csv --methods uniform sabi --seeds 1 {ENCODER}"
LABELLING = (
    f"fit --config text-pool --config margin --data.path pool.csv --data.classes [billing,login,outage] {ENCODER} "
    "--trainer.callbacks.budget 70 --trainer.callbacks.initial 20 --trainer.callbacks.step 10"
)
# Each fit's callback, and whether the module's head has a bias.
FITS = {
    "sabi": (lambda: li.SABI(warmup_epochs=2), True),
    "rebalance": (lambda: li.Rebalance("balanced_accuracy"), True),
    "rebalance-no-bias": (lambda: li.Rebalance("balanced_accuracy"), False),
    "active": (lambda: li.ActiveLearningLoop("margin", initial=32, step=16, budget=64, output_dir="rounds"), True),
}


class UsersModel(pl.LightningModule):
    """The first input is the row's number, which the module writes down."""

    def __init__(self, bias=True):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3, bias=bias))
        self.rows = []

    def forward(self, x):
        return self.net(x[:, 1:])

    def training_step(self, batch, batch_idx):
        self.rows.append(batch[0][:, 0].long().tolist())
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def loaders():
    data = TensorDataset(*torch.load("rows.pt"))
    return DataLoader(data, 8, shuffle=True), DataLoader(data, 32)


def raw_inputs(task):
    if task == "image":
        return list(tiny.pictures((3, 3, 3), size=8, seed=5)[0])
    return ["my invoice is down", "please help password", "we saw bob lee in new york today", "acme is offline"]


class SavesTwice(pl.Callback):
    def __init__(self, name):
        self.name = name

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step == 27:
            trainer.save_checkpoint(f"{self.name}-step.ckpt")

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint(f"{self.name}-epoch.ckpt")


def store_fits():
    labels = torch.repeat_interleave(torch.tensor([70, 18, 8]))[torch.randperm(96)]
    features = torch.randn(96, 4) + 1.5 * nn.functional.one_hot(labels, 4)
    torch.save((torch.column_stack([torch.arange(96), features]), labels), "rows.pt")
    expected = {}
    for name, (make, bias) in FITS.items():
        trainer = tiny.trainer(make(), SavesTwice(name), max_epochs=4)
        trainer.fit(model := UsersModel(bias), *loaders())
        expected[name] = {"rows": model.rows, "steps": trainer.global_step}
        for moment in ("step", "epoch"):
            logits = tiny.trainer(make()).predict(UsersModel(bias), loaders()[1], ckpt_path=f"{name}-{moment}.ckpt")
            expected[name][moment] = torch.cat(logits).tolist()
    shutil.rmtree("rounds")
    return expected


def store_runs():
    tiny.write_table("text.csv", tiny.tickets())
    tiny.write_conll("tagged.conll", tiny.sentences())
    tiny.write_npz("images.npz", size=8)
    expected = {}
    for task, flags in RUNS.items():
        main(f"fit {flags} --trainer.default_root_dir runs/{task}".split())
        [folder] = Path("runs", task).iterdir()
        main(f"export --ckpt_path {folder}/best.ckpt --output exports/{task}".split())
        expected[task] = li.load(f"exports/{task}").predict(raw_inputs(task))
    main(STUDY.split())
    return expected


def store_ledger():
    """One answered round with a skip and a dispute, and one that is still pending."""
    truth = dict(tiny.tickets())
    tiny.write_table("pool.csv", [(text,) for text in truth], ("text",))
    main(LABELLING.split())
    with Path("labels/round-0.csv").open(encoding="utf-8-sig") as file:
        answers = [(row["id"], truth[row["text"]]) for row in csv.DictReader(file)]
    tiny.write_table("labels/answers/first.csv", [*answers[:-1], (answers[-1][0], "(skip)")], ("id", "label"))
    other = "outage" if answers[-2][1] != "outage" else "login"
    tiny.write_table("labels/answers/second.csv", [(answers[-2][0], other)], ("id", "label"))
    main([*LABELLING.split(), "--trainer.default_root_dir", "scratch"])
    shutil.rmtree("scratch")
    return {"labels": dict(answers[:-2]), "disputed": answers[-2][0], "skipped": answers[-1][0]}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        tiny.save_encoder("encoder")
        expected = {"fits": store_fits(), "predictions": store_runs(), "ledger": store_ledger()}
        Path("expected.json").write_text(json.dumps(expected))
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(".", filter=anonymous)
