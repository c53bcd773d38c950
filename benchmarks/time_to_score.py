"""The time until ``auto`` reaches the best validation score of the Hugging Face Trainer, with nothing cached."""

import contextlib
import io
import os
import tempfile

import lightning.pytorch as pl
from sklearn.metrics import f1_score

from benchmarks import workloads
from benchmarks.timing import DEVICE, in_own_process, now
from lightning_imbalance.cli.main import main


class StopAt(pl.Callback):
    seconds = None

    def __init__(self, score: float):
        self.score = score

    def on_fit_start(self, trainer, module):
        self.started = now()

    def on_validation_end(self, trainer, module):
        if (
            not trainer.sanity_checking
            and not StopAt.seconds
            and trainer.callback_metrics["val/macro_f1"] >= self.score
        ):
            StopAt.seconds, trainer.should_stop = now() - self.started, True


def auto(name, path, score):
    def measure():
        flags = [
            "--trainer.precision=32",
            f"--trainer.callbacks+={__name__}.StopAt",
            f"--trainer.callbacks.score={score}",
        ]
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            os.environ["XDG_CACHE_HOME"] = folder  # for the features. The hub has read its own setting by now.
            flags += [f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false"]
            main(["fit", "--config", name, "--config", "auto", *([f"--data.path={path}"] if path else []), *flags])
        return StopAt.seconds

    workloads.task(name, path)  # imports the hub's client before the cache folder moves
    return measure


def hugging_face_trainer(name, path):
    """Three epochs, as by default, but at a learning rate that suits so small an encoder."""
    import transformers

    ours, data = workloads.task(name, path)
    train, val = (
        [{key: own.tolist() for key, own in item.items()} for item in data.dataset(s)] for s in ("train", "val")
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        ours.hparams["encoder"], num_labels=len(ours.class_names)
    )

    def measure():
        reached = []

        def note(found):
            reached.append((f1_score(found.label_ids, found.predictions.argmax(1), average="macro"), now() - started))
            return {}

        with tempfile.TemporaryDirectory() as folder:
            settings = {f"per_device_{stage}_batch_size": data.batch_size for stage in ("train", "eval")}
            settings |= {"eval_strategy": "epoch", "save_strategy": "no", "disable_tqdm": True}
            arguments = transformers.TrainingArguments(folder, learning_rate=3e-4, use_cpu=DEVICE == "cpu", **settings)
            collator = transformers.DataCollatorWithPadding(ours.tokenizer)
            trainer = transformers.Trainer(model, arguments, collator, train, val, compute_metrics=note)
            trainer.remove_callback(transformers.PrinterCallback)
            started = now()
            trainer.train()
        return max(reached, key=lambda pair: pair[0])

    return measure


def run(options):
    for name, path in (("googlenews-t", options.googlenews), ("banking77", options.banking)):
        with in_own_process(hugging_face_trainer, name, path) as theirs:
            score, their_seconds = theirs()
        with in_own_process(auto, name, path, score) as ours:
            seconds = ours()
        result = f"{their_seconds / seconds:.2f}x as fast, in one turn | {seconds:.0f} s" if seconds else "never | "
        what = f"Reaching a validation macro F1 of {score:.3f} with `auto`, {name}"
        yield f"| {what} | Hugging Face Trainer | {result} | {their_seconds:.0f} s |"
