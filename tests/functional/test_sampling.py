import math
import random
import statistics

import pytest
import torch

from lightning_imbalance.functional import sampling
from lightning_imbalance.functional.history import EMPTY, history_uncertainty, merge_moments, push_predictions
from tests import reference

seeds = pytest.mark.parametrize("seed", range(12))


def random_case(seed):
    """Labels with K from 1 up and a gap among the classes, and histories of uneven length."""
    rng = random.Random(seed)
    num_classes = (1, 2, 3, 40)[seed % 4]
    present = [label for label in range(num_classes) if label != 1 or num_classes == 2]
    labels = rng.choices(present, [1 / (1 + label) for label in present], k=rng.choice([1, 7, 211]))
    histories = [rng.choices([label, label, *range(num_classes)], k=rng.randint(0, 6)) for label in labels]
    padded = torch.tensor([[EMPTY] * (6 - len(history)) + history for history in histories], dtype=torch.int16)
    return num_classes, labels, histories, padded.T


@seeds
def test_uncertainty(seed):
    num_classes, labels, histories, history = random_case(seed)
    wrong_only = [reference.uncertainty(h, label, num_classes) for h, label in zip(histories, labels, strict=True)]
    everything = [reference.uncertainty(h, None, num_classes) for h in histories]
    assert history_uncertainty(history, num_classes, torch.tensor(labels)).tolist() == pytest.approx(wrong_only)
    assert history_uncertainty(history, num_classes).tolist() == pytest.approx(everything)


def test_uncertainty_is_the_same_across_chunks():
    num_classes, labels, _, history = random_case(3)
    repeats = 70_000 // len(labels)
    many = history_uncertainty(history.repeat(1, repeats), num_classes, torch.tensor(labels).repeat(repeats))
    torch.testing.assert_close(many, history_uncertainty(history, num_classes, torch.tensor(labels)).repeat(repeats))


@seeds
def test_distributions(seed):
    _, labels, _, _ = random_case(seed)
    classes, values = torch.tensor(labels), torch.rand(len(labels), dtype=torch.float64)
    share = sampling.gini(classes.bincount())
    assert share == pytest.approx(reference.gini(classes.bincount().tolist()))
    blended = sampling.sabi_probabilities(values, sampling.class_prior_probabilities(classes), 30.0, share)
    assert blended.tolist() == pytest.approx(reference.sabi(values.tolist(), labels, 30.0))
    assert float(blended.sum()) == pytest.approx(1)
    without_prior = sampling.sabi_probabilities(values, sampling.class_prior_probabilities(classes), 30.0, 0.0)
    assert without_prior.tolist() == pytest.approx(reference.sab(values.tolist(), 30.0))
    assert sampling.class_prior_probabilities(classes, 0.5).tolist() == pytest.approx(
        reference.class_prior(labels, 0.5)
    )


def test_gini_of_cifar_100_lt_is_the_papers():
    counts = torch.tensor([int(500 * 100 ** (-index / 99)) for index in range(100)])
    assert sampling.gini(counts) == pytest.approx(0.59, abs=0.005)


@seeds
def test_pressure(seed):
    rng = random.Random(seed)
    first, now = rng.uniform(0.01, 1), rng.uniform(0, 1)
    assert sampling.entropy_pressure(100, now, first) == pytest.approx(reference.pressure(100, first, now, 500))


def test_pressure_at_its_edges():
    assert sampling.entropy_pressure(100, 0.0, 0.0) == sampling.entropy_pressure(100, 0.3, 0.0) == 100
    assert sampling.entropy_pressure(100, 0.0, 0.3) == 1
    assert [sampling.decayed_pressure(100, epoch, 3, 5) for epoch in (3, 4, 5, 6)] == pytest.approx([100, 10, 1, 1])
    assert sampling.decayed_pressure(100, 3, 3, 3) == 100


@seeds
def test_warmup_rule(seed):
    rng = random.Random(seed)
    losses = [rng.random() for _ in range(8)]
    ends = [count for count in range(9) if sampling.loss_has_settled(losses[:count])]
    assert min(ends, default=math.inf) == reference.warmup_epochs(losses)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_broken_loss_never_ends_the_warmup(bad):
    losses = [bad, 3.0, 2.0, 1.9]
    assert [sampling.loss_has_settled(losses[:count]) for count in (3, 4)] == [False, True]
    assert not sampling.loss_has_settled([3.0, 2.0, bad])


@seeds
def test_history_keeps_each_examples_latest_predictions(seed):
    rng = random.Random(seed)
    history, lists = torch.empty(0, 9, dtype=torch.int16), [[] for _ in range(9)]
    for _ in range(7):
        predicted = rng.choices([EMPTY, 0, 1, 2], k=9)
        history = push_predictions(history, torch.tensor(predicted), window=3)
        lists = [[*old, new][-3:] if new != EMPTY else old for old, new in zip(lists, predicted, strict=True)]
        assert [[label for label in column if label != EMPTY] for column in history.T.tolist()] == lists


@seeds
def test_active_bias_from_running_moments(seed):
    torch.manual_seed(seed)
    moments, seen = torch.zeros(3, 12, dtype=torch.float64), [[] for _ in range(12)]
    for _ in range(4):
        index, values = torch.randint(11, (9,)), torch.rand(9, dtype=torch.float64)
        moments = merge_moments(moments, index, values)
        for example, value in zip(index.tolist(), values.tolist(), strict=True):
            seen[example].append(value)
    assert moments[1].tolist() == pytest.approx([statistics.fmean(values or [0]) for values in seen])
    probabilities = sampling.active_bias_probabilities(sampling.confidence_spread(moments[2], moments[0]))
    assert probabilities.tolist() == pytest.approx(reference.active_bias(seen))


def test_active_bias_is_uniform_when_nothing_varies():
    assert sampling.active_bias_probabilities(torch.zeros(4)).tolist() == [0.25] * 4


@seeds
def test_a_draw_rounds_each_expectation_up_or_down(seed):
    torch.manual_seed(seed)
    probabilities = torch.rand(50, dtype=torch.float64) ** 4 * (torch.rand(50) > 0.3)
    probabilities /= probabilities.sum()
    size = (1, 50, 333)[seed % 3]
    counts = sampling.systematic_draw(probabilities, size).bincount(minlength=50)
    assert counts.sum() == size
    assert ((counts - size * probabilities).abs() < 1).all()


def test_draws_are_unbiased_and_shuffled():
    probabilities = torch.tensor([0.05, 0.15, 0.3, 0.5])
    draws = torch.stack([sampling.systematic_draw(probabilities, 3) for _ in range(4000)])
    for position in draws.T:
        assert (position.bincount() / 4000).tolist() == pytest.approx(probabilities.tolist(), abs=0.025)


def test_a_draw_from_more_than_two_to_the_24_examples():
    size = 2**24 + 1000
    classes = torch.zeros(size, dtype=torch.long)
    classes[-500:] = 1
    drawn = sampling.systematic_draw(sampling.class_prior_probabilities(classes), size)
    assert abs(int(classes[drawn].sum()) - size / 2) <= 1
    assert len(drawn[drawn >= size - 500].unique()) == 500
