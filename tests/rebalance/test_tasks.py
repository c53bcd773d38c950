"""Rebalance on this package's modules."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from sklearn.metrics import f1_score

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
    assert "offsets for balanced_accuracy" in said() and "starts from the class means" in said()
    command(f"export --ckpt_path {run}/best.ckpt --output model")
    assert any(json.loads(Path("model/model.json").read_text())["rule"]["offset"])
    tested = pd.read_csv(run / "test_predictions.csv")
    command(f"predict --ckpt_path model {' '.join(tasks[task].split()[:2])} --output all.csv")
    predicted = pd.read_csv("all.csv", index_col=0)["prediction"]
    assert list(predicted[tested["id"]]) == list(tested["prediction"])


def test_a_comparison_says_what_was_tuned_and_for_what(command, tasks):
    printed = command(f"compare --config image {tasks['image']} --methods rebalance rebalance+logit-adjust --seeds 1")
    assert "cross-fitted" in printed and "use the recipe rebalance-balanced" in printed
    assert pd.read_csv("study/results.csv")["test/macro_f1"].nunique() == 1


def test_the_validation_score_is_cross_fitted():
    model, data, trainer = digits(li.Rebalance())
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


def test_a_tagger_is_refused(encoder):
    data = li.TaggingDataModule(tiny.write_conll("tagged.conll", tiny.sentences()))
    with pytest.raises(li.ImbalanceError, match="for classifiers"):
        tiny.trainer(li.Rebalance(), max_epochs=1).fit(li.SequenceTagger(data.class_names, encoder), data)
