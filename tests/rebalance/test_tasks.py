"""Rebalance on this package's modules."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from sklearn.metrics import f1_score
from torch.utils.data import DataLoader, TensorDataset

import lightning_imbalance as li
from lightning_imbalance.functional.offsets import tune_offset
from lightning_imbalance.functional.priors import log_prior
from tests import tiny


def digits(*callbacks, epochs=2, **options):
    data = li.ImageDataModule(dataset="digits", imbalance_factor=20, val_fraction=0.25, batch_size=32)
    model = li.ImageClassifier(data.class_names, "small", image_size=8, flip="none", learning_rate=5e-3, **options)
    (trainer := tiny.trainer(*callbacks, max_epochs=epochs)).fit(model, data)
    return model, data, trainer


@pytest.mark.parametrize("task", ["text", "image"])
def test_predict_gives_what_test_measured(command, tasks, task, said):
    command(f"fit --config {task} --config rebalance-balanced {tasks[task]} --trainer.default_root_dir runs")
    [run] = Path("runs").iterdir()
    assert "the final weights are" in said() and "Rebalance: the head starts" in said()
    command(f"export --ckpt_path {run}/best.ckpt --output model")
    tested = pd.read_csv(run / "test_predictions.csv")
    command(f"predict --ckpt_path model {' '.join(tasks[task].split()[:2])} --output all.csv")
    predicted = pd.read_csv("all.csv", index_col=0)["prediction"]
    assert list(predicted[tested["id"]]) == list(tested["prediction"])


def test_a_comparison_says_what_was_tuned_and_for_what(command, tasks):
    printed = command(f"compare --config image {tasks['image']} --methods rebalance rebalance+logit-adjust --seeds 1")
    assert "cross-fitted" in printed and "use the recipe rebalance-balanced" in printed
    assert pd.read_csv("study/results.csv")["test/macro_f1"].nunique() == 1


def test_the_validation_score_is_cross_fitted():
    model, data, trainer = digits(li.Rebalance(power=0, class_mean_head=False, blend=0))
    batches = list(data.val_dataloader())
    logits = torch.cat([model.eval()(batch) for batch in batches]) - model.rule.offset
    labels = torch.cat([batch["labels"] for batch in batches])
    offset, decisions = tune_offset(logits, labels, model.rule.correction, log_prior(model.class_counts), "macro_f1")
    assert torch.allclose(model.rule.offset, offset, atol=1e-4)
    assert trainer.callback_metrics["val/macro_f1"] == pytest.approx(f1_score(labels, decisions, average="macro"))


def test_it_learns_a_long_tail_sooner():
    scores = []
    for callbacks in ([], [li.Rebalance("balanced_accuracy")]):
        model, data, trainer = digits(*callbacks, epochs=4)
        scores.append(trainer.test(model, data, verbose=False)[0]["test/balanced_accuracy"])
    assert scores[1] > scores[0] + 0.15


def test_logit_adjustment_does_not_stack_on_it():
    offsets = []
    for tau in (0.0, 1.0):
        torch.manual_seed(0)
        offsets.append(digits(li.Rebalance(), logit_adjustment=tau)[0].rule.offset)
    assert torch.allclose(*offsets, atol=1e-3)


def test_a_target_keeps_its_threshold():
    data = li.ImageDataModule(tiny.write_class_folders("pets", (60, 20)), val_fraction=0.3)
    model = li.ImageClassifier(data.class_names, "small", image_size=8, positive_class="dog", target={"specificity": 1})
    (trainer := tiny.trainer(li.Rebalance(), max_epochs=1)).fit(model, data)
    assert model.rule.offset[0] == 0 and trainer.callback_metrics["val/specificity"] == 1


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("method", [list, lambda: [li.Rebalance()]], ids=["plain", "Rebalance"])
def test_an_operating_point_survives_weight_averaging(method, weights_only):
    def split(size):
        labels = (torch.arange(size) % 5 == 0).long()
        return (torch.rand(size, 3, 8, 8) * 200 + 6 * labels[:, None, None, None]).byte(), labels

    (x, y), saver = split(500), ModelCheckpoint("saved", "last", save_weights_only=weights_only)
    model = li.ImageClassifier(["0", "1"], "small", image_size=8, positive_class="1", target={"sensitivity": 0.9})
    data = [DataLoader(TensorDataset(*own), 50) for own in (split(500), (x, y))]
    tiny.trainer(WeightAveraging(), *method(), saver, max_epochs=2).fit(model, *data)
    for served in (model, li.load("saved/last.ckpt").model):
        assert served.eval().predict_step(x)["classes"][y == 1].float().mean() == pytest.approx(0.9)


def test_a_tagger_is_refused(encoder):
    data = li.TaggingDataModule(tiny.write_conll("tagged.conll", tiny.sentences()))
    with pytest.raises(li.ImbalanceError, match="for classifiers"):
        tiny.trainer(li.Rebalance(), max_epochs=1).fit(li.SequenceTagger(data.class_names, encoder), data)
