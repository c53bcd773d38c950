import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import lightning_imbalance as li
from tests import reference
from tests.sampling.toys import X, Y, examples


@pytest.mark.parametrize("labels", [Y, Y.tolist(), ["abc"[label] for label in Y], TensorDataset(X, Y)], ids=type)
def test_the_sampler_draws_each_row_as_often_as_its_class_says(labels):
    sampler = li.RebalancedSampler(labels)
    first, second = list(sampler), list(sampler)
    expected = len(Y) * torch.tensor(reference.class_prior(Y.tolist(), 0.5))
    assert (torch.tensor(first).bincount(minlength=len(Y)) - expected).abs().max() < 1 and len(sampler) == len(first)
    sampler.set_epoch(1)
    assert first != second == list(sampler) != list(li.RebalancedSampler(labels, seed=1))


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_folded_model_decides_as_the_wrapper_did(outputs):
    counts = (900, 90, 30)[: max(outputs, 2)]
    x, y = examples(counts)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, outputs))
    model[0].weight.data, model[1].weight.data = (
        torch.eye(4),
        torch.eye(4)[:outputs] if outputs > 1 else torch.eye(4)[1:2],
    )
    model[1].bias.data = torch.tensor([3.0, 0, -1]) if outputs > 1 else torch.tensor([-3.0])
    wrapped = li.nn.WithDecisionRule(model, len(counts)).fit([(x[:, 1:], y)], counts, objective="balanced_accuracy")
    before = wrapped(x[:, 1:])
    assert wrapped.fold() is model is wrapped.fold()
    decided = model(x[:, 1:]).argmax(1) if outputs > 1 else (model(x[:, 1:])[:, 0] > 0).long()
    assert decided.equal(before.classes) and (decided[y == y.max()] == y.max()).float().mean() > 0.4
    torch.testing.assert_close(wrapped(x[:, 1:]).probabilities, before.probabilities)


def test_a_model_without_a_bias_cannot_be_folded():
    wrapped = li.nn.WithDecisionRule(nn.Linear(5, 3, bias=False), 3).fit([(X, Y)], Y.bincount(), objective="macro_f1")
    with pytest.raises(li.ImbalanceError, match="No bias"):
        wrapped.fold()


def test_large_linear_layers_give_the_same_as_convolutions():
    from lightning_imbalance.nn.quick_linear import LinearAsConvolution

    layer, inputs = nn.Linear(256, 300), torch.randn(4, 70, 256)
    with torch.no_grad(), LinearAsConvolution():
        quick = layer(inputs)
    torch.testing.assert_close(quick, layer(inputs))
