import itertools
from collections import Counter

import pytest
import torch
from seqeval.metrics import f1_score
from seqeval.metrics.sequence_labeling import get_entities

from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.nn import CRF, TunedCRF
from tests.functional.test_crf import BIO, BIOES, all_paths, is_well_formed

MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 1], [0, 0, 1, 0, 0]]).bool()


def spans_of(path, names):
    return get_entities([names[tag] for tag in path])


def by_enumeration(crf, emissions, names):
    """The spans that should be given at any threshold, with their probabilities."""
    chances = Counter()
    for path, log_probability in zip(*all_paths(crf, emissions, names), strict=True):
        chances.update(dict.fromkeys(spans_of(path, names), float(log_probability.exp())))
    best = {span[2]: span for span in sorted(chances, key=chances.get)}.values()
    return {
        span: chances[span]
        for span in best
        if not any(chances[rival] > chances[span] and rival[1] <= span[2] and span[1] <= rival[2] for rival in best)
    }


@pytest.mark.parametrize("names", [BIO, BIOES])
@pytest.mark.parametrize("scale", [0.5, 2, 30])
@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_against_enumeration(names, scale, seed):
    torch.manual_seed(seed)
    crf = TunedCRF(names).double()
    for parameter in crf.parameters():
        parameter.normal_()
    emissions = torch.randn(4, 5, 5, dtype=torch.float64) * scale
    crf.threshold.fill_(0.15)
    decoded, probabilities = crf.decode(emissions, MASK), crf.candidates(emissions, MASK)[1][..., 0]
    assert (decoded[~MASK] == -100).all()
    for row, real in enumerate(MASK):
        expected = {span: p for span, p in by_enumeration(crf, emissions[row, real], names).items() if p > 0.15}
        assert is_well_formed(decoded[row, real], names)
        found = {span: float(probabilities[row, real][span[1]]) for span in spans_of(decoded[row, real], names)}
        assert found == pytest.approx(expected, abs=1e-6)


def test_a_likely_span_with_doubtful_bounds_is_kept_where_the_best_path_drops_it():
    tuned, plain = TunedCRF(BIO), CRF(5, BIO)
    for parameter in (*tuned.parameters(), *plain.parameters()):
        torch.nn.init.zeros_(parameter)
    # Nothing: 0.36. A span of one word: 0.33. One of two: 0.31.
    emissions = torch.tensor([[[0.36, 0.33, 0, 0, 0], [0.33, 0, 0.31, 0, 0]]]).log()
    assert plain.decode(emissions).tolist() == [[0, 0]] and tuned.decode(emissions).tolist() == [[1, 0]]


@pytest.mark.parametrize("scale", [1, 1e4])
@pytest.mark.parametrize("length", [1, 3000])
def test_sure_scores_give_the_best_path_at_any_length(scale, length):
    crf = TunedCRF(BIO)
    tags = torch.tensor([[3, *[4] * (length - 1)], [1] * length, [0] * length])
    assert torch.equal(crf.decode(torch.nn.functional.one_hot(tags, 5) * 30.0 * scale), tags)


def test_tuning_finds_the_best_setting_and_scores_each_fold_without_it():
    crf, mask = TunedCRF(BIO), torch.arange(8) < torch.randint(1, 9, (60, 1))
    truth = torch.randn(60, 8, 5)
    gold, emissions = CRF(5, BIO).decode(truth, mask), 2 * (truth + torch.randn(60, 8, 5))

    def f1(tags, rows):
        return f1_score(*([[BIO[tag] for tag in row if tag >= 0] for row in both[rows]] for both in (gold, tags)))

    cross_fitted = crf.tune(*crf.candidates(emissions, mask), gold)
    tuned, decodings = crf.decode(emissions, mask), []
    for temperature, threshold in itertools.product((1, 1.5, 2, 3), torch.linspace(0.5, 0.1, 9)):
        crf.temperature.fill_(temperature)
        crf.threshold.fill_(threshold)
        decodings.append(crf.decode(emissions, mask))
    assert f1(tuned, slice(None)) == pytest.approx(max(f1(tags, slice(None)) for tags in decodings))
    for fold in range(5):
        held = torch.arange(60) % 5 == fold
        assert torch.equal(cross_fitted[held], max(decodings, key=lambda tags: round(f1(tags, ~held), 6))[held])


def test_it_needs_the_tag_o():
    with pytest.raises(ConfigurationError, match="tag O"):
        TunedCRF(["B-A", "I-A"])
