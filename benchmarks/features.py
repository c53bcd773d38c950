"""The rest of the product, through Python and the command line, on a small input and one ten times as large."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch
import torchmetrics

import lightning_imbalance as li
from benchmarks import workloads
from benchmarks.timing import DEVICE, compare, timed
from lightning_imbalance.metrics import ClassificationScores

PLAIN_CLI = "from lightning.pytorch.cli import LightningCLI; LightningCLI()"
PIPELINE = """
import sys, pandas, transformers
classify = transformers.pipeline("text-classification", sys.argv[1], batch_size=64, top_k=None, truncation=True)
scores = classify(pandas.read_csv(sys.argv[2])["text"].tolist())
pandas.DataFrame({item["label"]: item["score"] for item in row} for row in scores).to_csv(sys.stdout)
"""


def python(*args):
    return timed(lambda: subprocess.run([sys.executable, *map(str, args)], check=True, capture_output=True))


def command(*args):
    return python("-m", "lightning_imbalance", *args)


def write_texts(data, size, path):
    """Write ``size`` titles, each made distinct by a word from another."""
    rows, others = (data.rows.sample(size, replace=True, random_state=seed) for seed in (0, 1))
    texts = rows["input"].to_numpy() + " " + others["input"].str.split().str[0].to_numpy()
    pd.DataFrame({"text": texts, "label": rows["label"].to_numpy()}).to_csv(path, index=False)
    return path


def start_up():
    for flags in (["--help"], ["fit", "--help"]):
        ours, theirs = command(*flags), python("-c", PLAIN_CLI, *flags)
        yield compare(f"`lightning-imbalance {' '.join(flags)}`", "a bare LightningCLI", ours, theirs, 3, warm_up=False)


def reading(path, size, model):
    import datasets

    def ours():
        data = li.TextDataModule(path)
        data.trainer = trainer
        for split in ("train", "val", "test"):
            data.dataset(split)

    def theirs():
        with tempfile.TemporaryDirectory() as cache:
            rows = datasets.Dataset.from_csv(str(path), cache_dir=cache).class_encode_column("label")
            parts = rows.train_test_split(0.2, stratify_by_column="label")
            parts.map(lambda batch: model.tokenizer(batch["text"], truncation=True), batched=True)

    (trainer := workloads.quiet_trainer()).strategy.connect(model)
    return compare(
        f"Reading, splitting and tokenising {size:,} texts", "Hugging Face datasets", timed(ours), timed(theirs), 3
    )


def scoring(size, classes=1000):
    batches = list(
        zip(torch.randn(size, classes).split(256), workloads.long_tailed_labels(size, classes).split(256), strict=True)
    )
    kinds = ("Accuracy", "F1Score", "Specificity", "AUROC", "AveragePrecision")

    def score(metric, finish):
        for logits, labels in batches:
            metric.update(logits, labels)
        finish(metric)

    def theirs():
        metrics = [
            getattr(torchmetrics, kind)(task="multiclass", num_classes=classes, average="macro") for kind in kinds
        ]
        score(torchmetrics.MetricCollection(metrics), torchmetrics.MetricCollection.compute)

    ours = timed(lambda: score(ClassificationScores(list(map(str, range(classes)))), ClassificationScores.scores))
    return compare(
        f"All metrics, {size:,} examples, 1,000 classes", "torchmetrics' own classes", ours, timed(theirs), 3
    )


def checkpointing(model, data, size, path):
    def saver(*callbacks):
        texts = li.TextDataModule(write_texts(data, size, path.with_suffix(".csv")), test_fraction=0)
        trainer = workloads.quiet_trainer(*callbacks, max_epochs=3, limit_train_batches=1)
        trainer.fit(model, texts)
        return timed(lambda: trainer.save_checkpoint(path))

    theirs, ours = saver(), saver(li.SABI(warmup_epochs=2))
    return compare(f"Saving a checkpoint with SABI, {size:,} texts", "without SABI", ours, theirs, 5, "time")


def predicting(path, size, checkpoint, pretrained):
    import transformers

    model = li.TextClassifier.load_from_checkpoint(checkpoint)
    classify = transformers.pipeline("text-classification", str(pretrained), batch_size=64, top_k=None, device=DEVICE)
    ours = timed(lambda: workloads.quiet_trainer().predict(model, li.TextDataModule(path)))
    theirs = timed(lambda: classify(pd.read_csv(path)["text"].tolist(), truncation=True))
    yield compare(
        f"Predicting {size:,} texts in Python", "transformers' pipeline", ours, theirs, 3, warm_up=size < 1000
    )
    ours, theirs = (
        command("predict", "--ckpt_path", checkpoint, "--data.path", path),
        python("-c", PIPELINE, pretrained, path),
    )
    yield compare(f"`predict` on {size:,} texts", "a script with that pipeline", ours, theirs, 3, warm_up=False)


def run(options):
    import transformers

    yield from start_up()
    model, data = workloads.task("googlenews-t", options.googlenews)
    with tempfile.TemporaryDirectory() as scratch:
        texts, checkpoint, pretrained = (Path(scratch, name) for name in ("texts.csv", "model.ckpt", "pretrained"))
        for size in (20_000, 200_000):
            yield reading(write_texts(data, size, texts), size, model)
        for size in (2_000, 20_000):
            yield scoring(size)
        for size in (20_000, 200_000):
            yield checkpointing(model, data, size, checkpoint)
        name, classes = model.hparams["encoder"], len(model.class_names)
        transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=classes).save_pretrained(
            pretrained
        )
        model.tokenizer.save_pretrained(pretrained)
        for size in (400, 4_000):
            yield from predicting(write_texts(data, size, texts), size, checkpoint, pretrained)
