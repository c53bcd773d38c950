import itertools
import math
from statistics import fmean

import pytest
import torch

from lightning_imbalance import BatchScores, active
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.functional.active import blend, diversity, pointer_spans, unit_vectors
from lightning_imbalance.nn import CRF


def walk_pointers(values, min_length):
    head, tail = 0, len(values)
    while tail - head > min_length and fmean(values[head + 1 : tail]) > fmean(values[head:tail]):
        head += 1
    while tail - head > min_length and fmean(values[head : tail - 1]) > fmean(values[head:tail]):
        tail -= 1
    return head, tail


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("min_length", [1, 4])
def test_pointers_move_as_in_the_paper(seed, min_length):
    torch.manual_seed(seed)
    values, lengths = torch.rand(200, 15, dtype=torch.float64) ** 4, torch.randint(1, 16, (200,))
    expected = [walk_pointers(row[:length], min_length) for row, length in zip(values.tolist(), lengths, strict=True)]
    assert list(zip(*(bound.tolist() for bound in pointer_spans(values, lengths, min_length)), strict=True)) == expected


def surprises(rows):
    return [-math.log(max(row)) for row in rows]


def entropy(rows):
    return -sum(p * math.log(p) for row in rows for p in row)


BY_WORD = {
    "ddsud": lambda rows: fmean(surprises(rows)[slice(*walk_pointers(surprises(rows), 4))]),
    "ddud": lambda rows: fmean(surprises(rows)),
    "token-entropy": entropy,
    "margin": lambda rows: max(1 - sorted(row)[-1] + sorted(row)[-2] for row in rows),
}


@pytest.fixture
def scores():
    lengths = torch.tensor([7, 1, 3, 6, 5])
    return BatchScores(2 * torch.randn(5, 7, 3), None, torch.arange(7) < lengths[:, None], CRF(3).requires_grad_(False))


def sentences(probabilities, mask):
    return [rows[real].tolist() for rows, real in zip(probabilities, mask, strict=True)]


@pytest.mark.parametrize("name", BY_WORD)
def test_word_level_scores(name, scores):
    expected = map(BY_WORD[name], sentences(scores.logits.softmax(2), scores.mask))
    assert active.STRATEGIES[name]().uncertainty(scores).tolist() == pytest.approx(list(expected), rel=1e-4)


def test_the_ends_rule_with_marginals(scores):
    marginals = sentences(scores.decoder.marginals(scores.logits, scores.mask), scores.mask)
    expected = [max(fmean(surprises(rows)[:2]), fmean(surprises(rows)[-2:])) for rows in marginals]
    strategy = active.DiverseSubsequences(subsequence="ends", min_length=2, marginals=True)
    assert strategy.uncertainty(scores).tolist() == pytest.approx(expected, rel=1e-4)


def test_path_level_scores(scores):
    best = []
    for emissions, real in zip(scores.logits, scores.mask, strict=True):
        paths = torch.tensor(list(itertools.product(range(3), repeat=int(real.sum()))))
        best.append(float(scores.decoder.nll(emissions[real].expand(len(paths), -1, -1), paths).min()))
    assert active.LeastConfidence().uncertainty(scores).tolist() == pytest.approx(best, rel=1e-4)
    per_word = torch.tensor(best) / scores.mask.sum(1)
    torch.testing.assert_close(active.NormalisedLogProbability().uncertainty(scores), per_word)


@pytest.mark.parametrize("name", [*BY_WORD, "least-confidence", "mnlp"])
def test_a_classifiers_example_is_one_word(name):
    logits = torch.randn(6, 4)
    expected = [BY_WORD.get(name, BY_WORD["ddud"])([row]) for row in logits.softmax(1).tolist()]
    assert active.STRATEGIES[name]().uncertainty(BatchScores(logits)).tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("spans", [True, False])
def test_frugal_against_trying_every_span(scores, spans):
    tags = torch.tensor([0] * 27 + [1, 2, 2, -100])
    strategy = active.Frugal(overhead=1.5, rarity=0.5, spans=spans)
    strategy.begin_query(Targets(torch.arange(1), tags, torch.tensor([31]), ["O", "B-PER", "I-PER"]))
    best = []
    for rows in sentences(scores.decoder.marginals(scores.logits, scores.mask), scores.mask):
        doubt = [entropy([row]) * (row[0] + (1 - row[0]) * (32 / 8) ** 0.5) for row in rows]
        bounds = itertools.combinations(range(len(rows) + 1), 2) if spans else [(0, len(rows))]
        best.append(max((sum(doubt[start:end]) / (end - start + 1.5), start, end) for start, end in bounds))
    assert strategy.uncertainty(scores).tolist() == pytest.approx([ratio for ratio, *_ in best], rel=1e-4)
    assert not spans or torch.stack(strategy.spans(scores), 1).tolist() == [bounds for _, *bounds in best]


def test_diversity_is_one_less_the_mean_cosine():
    pool, labelled = torch.randn(9, 5), torch.randn(4, 5)
    expected = 1 - torch.nn.functional.cosine_similarity(pool[:, None], labelled, dim=2).mean(1)
    torch.testing.assert_close(diversity(pool, unit_vectors(labelled).mean(0)), expected)


def test_the_blend_and_its_weight():
    assert blend(torch.tensor([1.0, 3, 2]), torch.tensor([7.0, 5, 5]), 0.75).tolist() == [0.75, 0.25, 0.125]
    assert blend(torch.tensor([1.0, 3]), torch.ones(2), 0.5).tolist() == [0, 0.5]
    weights = {name: [active.STRATEGIES[name]().diversity_weight(t) for t in range(3)] for name in ("ddsud", "sud")}
    assert weights == {"ddsud": pytest.approx([0.9, 0.63, 0.441]), "sud": [0.5] * 3}
