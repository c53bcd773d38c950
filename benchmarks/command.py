"""Start-up, and prediction through Python and the command line, on a small input and one ten times as large."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch

import lightning_imbalance as li
from benchmarks import workloads
from benchmarks.timing import DEVICE, compare, timed
from benchmarks.workloads import write_texts
from lightning_imbalance.serving.predictor import Predictor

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


def start_up():
    for flags in (["--help"], ["fit", "--help"]):
        ours, theirs = command(*flags), python("-c", PLAIN_CLI, *flags)
        yield compare(f"`lightning-imbalance {' '.join(flags)}`", "a bare LightningCLI", ours, theirs, 3, warm_up=False)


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


def predicting_images(size):
    import timm
    from torchvision import transforms

    model, loader = workloads.image_task(-(-size // 128))
    images = list(loader.dataset.tensors[0][:size].permute(0, 2, 3, 1).numpy())
    steps = [transforms.ToPILImage(), transforms.Resize(64), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize([0.5] * 3, [0.25] * 3)])
    peer, predictor = timm.create_model("resnet18", num_classes=7).to(DEVICE).eval(), Predictor(model.to(DEVICE))

    @torch.inference_mode()
    def theirs():
        for start in range(0, size, 64):
            peer(torch.stack([transform(own) for own in images[start : start + 64]]).to(DEVICE)).softmax(1).tolist()

    ours = timed(lambda: predictor.predict(images))
    return compare(f"Predicting {size:,} images in Python", "a timm loop", ours, timed(theirs), 3, warm_up=False)


def run(options):
    import transformers

    yield from start_up()
    yield predicting_images(5000)
    model, data = workloads.task("googlenews-t", options.googlenews)
    with tempfile.TemporaryDirectory() as scratch:
        texts, checkpoint, pretrained = (Path(scratch, name) for name in ("texts.csv", "model.ckpt", "pretrained"))
        (trainer := workloads.quiet_trainer(max_steps=1)).fit(model, data)
        trainer.save_checkpoint(checkpoint)
        name, classes = model.hparams["encoder"], len(model.class_names)
        peer = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=classes)
        peer.save_pretrained(pretrained)
        model.tokenizer.save_pretrained(pretrained)
        for size in (400, 4_000):
            yield from predicting(write_texts(data, size, texts), size, checkpoint, pretrained)
