import itertools
import math

import pytest
import torch
import torchcrf

from lightning_imbalance.errors import DataError
from lightning_imbalance.nn import CRF

BIO = ["O", "B-A", "I-A", "B-B", "I-B"]
BIOES = ["O", "B-A", "I-A", "E-A", "S-A"]
MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1], [1, 0, 1, 1], [0, 0, 1, 0]]).bool()


def is_well_formed(path, names):
    if names is None:
        return True
    tags = ["O", *(names[tag] for tag in path), "O"]
    pairs = list(itertools.pairwise(tags))
    if any(b[0] in "IE" and (a[0] not in "BI" or a[2:] != b[2:]) for a, b in pairs):
        return False
    return names is BIO or not any(a[0] in "BI" and b[0] not in "IE" for a, b in pairs)


def all_paths(crf, emissions, names):
    """Every legal path of one sequence, with its log-probability."""
    paths = [p for p in itertools.product(range(5), repeat=len(emissions)) if is_well_formed(p, names)]
    paths = torch.tensor(paths)
    scores = emissions[torch.arange(len(emissions)), paths].sum(1) + crf.transitions[paths[:, :-1], paths[:, 1:]].sum(1)
    scores = scores + crf.start_transitions[paths[:, 0]] + crf.end_transitions[paths[:, -1]]
    return paths, scores.log_softmax(0)


def random_crf(num_tags=5, names=None, scale=1.0):
    crf = CRF(num_tags, names).double()
    for parameter in crf.parameters():
        torch.nn.init.normal_(parameter, std=scale)
    return crf


@pytest.mark.parametrize("names", [None, BIO, BIOES])
@pytest.mark.parametrize(("emission_scale", "move_scale"), [(1, 1), (20, 1), (300, 1), (1e4, 1), (1, 500)])
@pytest.mark.parametrize("unknown", [0.0, 0.5])
def test_against_enumeration(names, emission_scale, move_scale, unknown):
    crf = random_crf(names=names, scale=move_scale)
    emissions = (torch.randn(5, 4, 5, dtype=torch.float64) * emission_scale).requires_grad_()
    tags, best = torch.full((5, 4), -100), torch.full((5, 4), -100)
    expected, marginals = [], torch.zeros(5, 4, 5, dtype=torch.float64)
    for row, real in enumerate(MASK):
        paths, log_probabilities = all_paths(crf, emissions[row, real], names)
        gold = paths[torch.randint(len(paths), ())].where(torch.rand(paths.shape[1]) >= unknown, -100)
        tags[row, real], best[row, real] = gold, paths[log_probabilities.argmax()]
        expected.append(-log_probabilities[((paths == gold) | (gold == -100)).all(1)].logsumexp(0))
        weighted = torch.nn.functional.one_hot(paths, 5) * log_probabilities.detach().exp()[:, None, None]
        marginals[row, real] = weighted.sum(0)
    expected, actual, weights = torch.stack(expected), crf.nll(emissions, tags, MASK), torch.randn(5).double()
    torch.testing.assert_close(actual, expected)
    inputs = [emissions, *crf.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, weights), torch.autograd.grad(expected, inputs, weights)
    )
    torch.testing.assert_close(crf.marginals(emissions, MASK), marginals)
    assert torch.equal(crf.decode(emissions, MASK), best)


@pytest.mark.parametrize("scale", [1, 15, 1000])
@pytest.mark.parametrize(("length", "num_tags"), [(2, 3), (9, 1), (300, 17)])
def test_against_pytorch_crf(scale, length, num_tags):
    ours, theirs = random_crf(num_tags), torchcrf.CRF(num_tags, batch_first=True).double()
    theirs.load_state_dict(ours.state_dict())
    emissions = (torch.randn(6, length, num_tags, dtype=torch.float64) * scale).requires_grad_()
    tags, mask = torch.randint(num_tags, (6, length)), torch.arange(length) < torch.randint(1, length + 1, (6, 1))
    actual, expected = ours.nll(emissions, tags, mask), -theirs(emissions, tags, mask, reduction="none")
    torch.testing.assert_close(actual, expected)
    gradients = torch.autograd.grad(actual.sum(), [emissions, ours.transitions])
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), [emissions, theirs.transitions]))
    decoded = ours.decode(emissions, mask)
    assert [path[real].tolist() for path, real in zip(decoded, mask, strict=True)] == theirs.decode(emissions, mask)


def test_a_very_unlikely_opening_is_not_lost():
    """The best path must pass through a tag whose probability underflows even float64."""
    crf = random_crf(names=BIO)
    emissions = torch.zeros(1, 2, 5, dtype=torch.float64)
    emissions[0, 0, 1], emissions[0, 1, 2] = -900, 2000
    assert crf.decode(emissions).tolist() == [[1, 2]]
    assert crf.marginals(emissions)[0, :, 1:3].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    crf, emissions, tags = CRF(5).to(dtype), (30 * torch.randn(3, 400, 5)).to(dtype), torch.randint(5, (3, 400))
    emissions.requires_grad_()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        actual = crf.nll(emissions, tags)
        actual.sum().backward()
    assert emissions.grad.dtype == dtype and emissions.grad.isfinite().all()
    torch.testing.assert_close(actual, crf.double().nll(emissions.double(), tags).float())


def test_masked_positions_are_never_read():
    crf, emissions, tags = CRF(5), torch.randn(5, 4, 5), torch.randint(5, (5, 4))
    spoilt = emissions.where(MASK[..., None], math.nan).requires_grad_()
    loss = crf.nll(spoilt, tags.where(MASK, 999), MASK.long())
    loss.sum().backward()
    assert torch.equal(loss, crf.nll(emissions, tags, MASK))
    assert spoilt.grad.isfinite().all() and not spoilt.grad[~MASK].any()


@pytest.mark.parametrize("scale", [1, 1000])
def test_an_empty_sequence_costs_nothing(scale):
    crf, mask = CRF(5, BIOES), torch.tensor([[True, True], [False, False]])
    emissions = scale * torch.randn(2, 2, 5)
    loss = crf.nll(emissions, torch.zeros(2, 2, dtype=torch.long), mask)
    loss.sum().backward()
    assert loss[1] == 0 and all(parameter.grad.isfinite().all() for parameter in crf.parameters())
    with torch.inference_mode():
        assert not crf.marginals(emissions * 1, mask)[1].any()
    assert crf.decode(emissions, mask)[1].tolist() == [-100, -100]


def test_an_emission_of_minus_infinity_forbids_a_tag():
    crf, emissions = CRF(3), torch.randn(2, 5, 3)
    emissions[..., 2] = -math.inf
    assert crf.nll(emissions, torch.zeros(2, 5, dtype=torch.long)).isfinite().all()
    assert not crf.marginals(emissions)[..., 2].any()


@pytest.mark.parametrize(
    ("tags", "message"),
    [([0, 2, 0], "break the tag scheme"), ([0, 2, -100], "break the tag scheme"), ([0, 5, 0], "between 0 and 4")],
)
def test_bad_tags_are_refused(tags, message):
    with pytest.raises(DataError, match=message):
        CRF(5, BIO).nll(torch.randn(1, 3, 5), torch.tensor([tags]))
