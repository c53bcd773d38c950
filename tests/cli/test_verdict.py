import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_rel
from sklearn.metrics import average_precision_score, balanced_accuracy_score, f1_score

from lightning_imbalance.reports.gain import Gain, resampled_scores, row_freedom
from lightning_imbalance.reports.intervals import scorer_of
from lightning_imbalance.reports.results import Outcome, Results
from lightning_imbalance.reports.saved_run import SavedRun
from lightning_imbalance.reports.verdict import verdict


def study(rng, counts, recalls, seed_noise=0.0, own_luck=0.3, own_rows=0.3):
    """Give three runs of each method. A row is easy or hard for all, for one method, and by luck for one run."""
    labels = np.repeat(np.arange(len(counts)), counts)
    shared, tables = rng.random(len(labels)), []
    for recall in recalls:
        method = np.where(rng.random(len(labels)) < own_rows, rng.random(len(labels)), shared)
        for _ in range(3):
            hardness = np.where(rng.random(len(labels)) < own_luck, rng.random(len(labels)), method)
            predicted = np.where(hardness < recall + seed_noise * rng.normal(), labels, (labels + 1) % len(counts))
            tables.append(pd.DataFrame({"group": "", "label": labels, "prediction": predicted}))
    return tables


def gain_in(tables):
    scores = np.array([scorer_of(own)(np.ones((len(own), 1)))["balanced_accuracy"][0] for own in tables])
    resampled = resampled_scores(tables, "balanced_accuracy", None, 100)
    return Gain.of(scores[3:] - scores[:3], resampled[3:] - resampled[:3], 1, row_freedom(tables[:1]))


@pytest.mark.parametrize(
    ("counts", "noise"),
    [((190, 10), {}), ((190, 10), {"own_luck": 0.02}), ((500, 500), {"seed_noise": 0.02})],
    ids=["10 rare rows", "the seeds agree", "the seeds differ"],
)
def test_equal_methods_seldom_have_a_winner(counts, noise):
    rng = np.random.default_rng(0)
    gains = [gain_in(study(rng, counts, (0.7, 0.7), **noise)) for _ in range(100)]
    assert np.mean([gain.is_clear and gain.mean > 0 for gain in gains]) <= 0.05


@pytest.mark.parametrize(("counts", "power"), [((500,) * 4, 0.8), ((800, 600, 400, 200), 0.7)])
def test_a_gain_of_three_points_is_found_on_2000_rows(counts, power):
    rng = np.random.default_rng(0)
    gains = [gain_in(study(rng, counts, (0.80, 0.83), 0.002)) for _ in range(40)]
    assert np.mean([gain.is_clear and gain.mean > 0 for gain in gains]) >= power


def test_a_class_called_na_and_an_empty_group_are_read_as_text():
    Path("test_predictions.csv").write_text("group,label,prediction,p(NA)\n,NA,None,\n,null,NA,0.5\n")
    table = SavedRun(Path()).predictions()
    assert table.iloc[:, :3].to_numpy().tolist() == [["", "NA", "None"], ["", "null", "NA"]]
    assert table["p(NA)"].isna().tolist() == [True, False]


def test_resampled_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels, ranked, weights = rng.choice(["a", "b"], 80), rng.random(80).round(1), rng.integers(3, size=80)
    table = pd.DataFrame({"label": labels, "prediction": np.where(ranked > 0.4, "b", "a"), "p(b)": ranked})
    found, pair = scorer_of(table, "b")(weights[:, None] * 1.0), (labels, table["prediction"])
    assert found["macro_f1"] == pytest.approx(f1_score(*pair, average="macro", sample_weight=weights))
    assert found["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(*pair, sample_weight=weights))
    assert found["auprc"] == pytest.approx(average_precision_score(labels == "b", ranked, sample_weight=weights))


def results_of(tables=(), **scores):
    outcomes, tables = [], iter(tables)
    for method, pairs in scores.items():
        for seed, (validated, tested) in enumerate(pairs):
            (folder := Path(method, str(seed))).mkdir(parents=True, exist_ok=True)
            if (table := next(tables, None)) is not None:
                table.to_csv(folder / "test_predictions.csv", index=False)
                tested = f1_score(table["label"], table["prediction"], average="macro")
            saved = {"format": 1, "monitor": "val/macro_f1", "val/macro_f1": validated, "test/macro_f1": tested}
            (folder / "metrics.json").write_text(json.dumps(saved))
            outcomes.append(Outcome(method, f"seed-{seed}", SavedRun(folder)))
    return Results("", outcomes, "uniform", ["--config=text", "--data.path", "my file.csv"])


UNIFORM, LEADING = [(0.5, 0.50), (0.5, 0.60), (0.5, 0.55)], [(0.7, 0.54), (0.7, 0.66), (0.7, 0.61)]


def test_the_leader_is_chosen_on_validation_and_the_test_is_corrected():
    alone, luckier = ttest_rel(*([score for _, score in own] for own in (LEADING, UNIFORM))), [(0.6, 0.9)] * 3
    found = verdict(results_of(uniform=UNIFORM, a=LEADING))
    assert found.answer == "a beats uniform."
    assert shlex.split(found.command)[1:] == ["fit", "--config=text", "--config=a", "--data.path", "my file.csv"]
    results = results_of(uniform=UNIFORM, a=LEADING, b=luckier, c=luckier, d=luckier)
    assert results.gains["a"].p_value == pytest.approx(4 * alone.pvalue)
    assert results.gains["a"].interval == pytest.approx(tuple(alone.confidence_interval(1 - 0.05 / 4)))
    found = verdict(results)
    assert "cannot tell a from" in found.answer and "--methods uniform a --seeds 0 1 2 3 4 " in found.command


def test_seeds_that_agree_do_not_make_up_for_few_rows_or_groups():
    labels = np.repeat([0, 1], [190, 10])
    tables = [
        pd.DataFrame({"id": range(200), "group": "", "label": labels, "prediction": labels * (np.arange(200) < found)})
        for found in (195, 195, 195, 197, 197, 197)
    ]
    copies = [table.assign(group=table["id"].astype(str)).loc[table.index.repeat(20)] for table in tables]
    for own in (tables, copies):
        found = verdict(results_of(own, uniform=UNIFORM, a=LEADING))
        assert "times the test rows would" in found.reasons[2] and "--folds 5" in found.command
    assert (
        verdict(results_of([own.assign(group="") for own in copies], uniform=UNIFORM, a=LEADING)).answer
        == "a beats uniform."
    )


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ([(0.9, 0.9)], "One run cannot tell"),
        ([(0.9, 0.6), (0.9, 0.7), (0.9, 0.65)], "no spread"),
        ([(0.9, 0.40), (0.9, 0.501), (0.9, 0.45)], "it is worse there"),
        (UNIFORM, "Nothing here speaks for another method"),
    ],
)
def test_other_verdicts(other, words):
    assert words in " ".join(verdict(results_of(a=other, uniform=UNIFORM)).reasons)
