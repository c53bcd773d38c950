"""Reading, scoring and saving, on a small input and one ten times as large."""

import tempfile
from pathlib import Path

import torch
import torchmetrics

import lightning_imbalance as li
from benchmarks import workloads
from benchmarks.timing import compare, timed
from benchmarks.workloads import write_texts
from lightning_imbalance.metrics import ClassificationScores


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


def run(options):
    model, data = workloads.task("googlenews-t", options.googlenews)
    with tempfile.TemporaryDirectory() as scratch:
        for size in (20_000, 200_000):
            yield reading(write_texts(data, size, Path(scratch, "texts.csv")), size, model)
        for size in (2_000, 20_000):
            yield scoring(size)
        for size in (20_000, 200_000):
            yield checkpointing(model, data, size, Path(scratch, "model.ckpt"))
