import math

import pytest
import torch
from torch.nn import functional as F

from lightning_imbalance import nn
from lightning_imbalance.nn.image_transform import ImageTransform

COUNTS, DRAWN = torch.tensor([800.0, 150.0, 50.0]), torch.tensor([500.0, 300.0, 200.0])


@pytest.fixture
def batch():
    return 3 * torch.randn(32, 3), torch.randint(3, (32,))


def with_counts(loss):
    loss.set_class_counts(COUNTS, DRAWN)
    return loss


def effective_number_weights(counts):
    return torch.tensor([(1 - 0.9999) / (1 - 0.9999**count) for count in counts.tolist()])


def test_focal_loss(batch):
    logits, labels = batch
    shares = logits.softmax(1)[range(32), labels].tolist()
    expected = sum(-((1 - p) ** 2) * math.log(p) for p in shares) / 32
    assert float(nn.FocalLoss(3, label_smoothing=0.1)(logits, labels)) == pytest.approx(expected, rel=1e-5)


def test_balanced_softmax_uses_the_drawn_shares(batch):
    logits, labels = batch
    weighted = DRAWN * logits.exp()
    expected = -(weighted[range(32), labels] / weighted.sum(1)).log().mean()
    torch.testing.assert_close(with_counts(nn.BalancedSoftmaxLoss(3))(logits, labels), expected)


def test_class_balanced_loss_uses_the_drawn_shares(batch):
    expected = F.cross_entropy(*batch, weight=effective_number_weights(DRAWN))
    torch.testing.assert_close(with_counts(nn.ClassBalancedLoss(3))(*batch), expected)


@pytest.mark.parametrize("progress", [0.79, 0.8])
def test_ldam_defers_its_weights(batch, progress):
    logits, labels = batch
    loss = with_counts(nn.LDAMLoss(3))
    loss.progress = progress
    margins = 0.5 * COUNTS**-0.25 / 50**-0.25
    weights = effective_number_weights(DRAWN) if progress >= 0.8 else None
    expected = F.cross_entropy(logits - 30 * margins * F.one_hot(labels), labels, weight=weights)
    torch.testing.assert_close(loss(logits, labels), expected)


@pytest.mark.parametrize("kind", [nn.BalancedSoftmaxLoss, nn.ClassBalancedLoss, nn.LDAMLoss])
def test_losses_stay_finite_with_an_empty_class(kind):
    loss = kind(3)
    loss.set_class_counts(torch.tensor([5, 0, 2]), torch.tensor([5.0, 0, 2]))
    assert loss(torch.randn(4, 3), torch.tensor([0, 2, 0, 0])).isfinite()


def test_cosine_head():
    head, features = nn.CosineHead(8, 3), torch.randn(5, 8)
    torch.testing.assert_close(head(features), 30 * F.cosine_similarity(features[:, None], head.weight, dim=2))


def spatial_map(module, features):
    pooled = torch.cat([features.mean(1, keepdim=True), features.max(1, keepdim=True).values], 1)
    return torch.sigmoid(F.conv2d(pooled, module.spatial.conv.weight, padding=3))


@pytest.mark.parametrize(
    ("training", "train_weight", "uses_label"),
    [(True, "label", True), (True, "expected", False), (False, "label", False)],
)
def test_frequency_aware_attention(training, train_weight, uses_label):
    module = nn.FrequencyAwareAttention(8, 3, alpha=0.5, temperature=2, train_weight=train_weight, gamma=0.7)
    module.train(training).set_class_counts(COUNTS)
    features, labels = torch.randn(6, 8, 4, 5), torch.randint(3, (6,))
    weights = (1000 / COUNTS) ** 0.5 / (1000 / 50) ** 0.5
    expectation = (module.pre_classifier(features.mean((2, 3))) / 2).softmax(1) @ weights
    weight = (weights[labels] if uses_label else expectation).view(6, 1, 1, 1)
    expected = features + 0.7 * weight * (spatial_map(module, features) * features)
    torch.testing.assert_close(module(features, labels).features, expected)


def test_alpha_can_be_learnt_for_each_class():
    module = nn.FrequencyAwareAttention(8, 3, learn_alpha=True)
    module.set_class_counts(COUNTS)
    module(torch.rand(3, 8, 2, 2), torch.arange(3)).features.sum().backward()
    assert module.alpha.grad.shape == (3,) and module.alpha.grad.all()


def test_cbam():
    module, features = nn.CBAM(32), torch.randn(3, 32, 4, 4)
    pooled = [pool(features, 1).flatten(1) for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d)]
    refined = features * torch.sigmoid(sum(map(module.channel, pooled))).view(3, 32, 1, 1)
    torch.testing.assert_close(module(features).features, refined * spatial_map(module, refined))


@pytest.mark.parametrize("make", [lambda: nn.CBAM(16), lambda: nn.FrequencyAwareAttention(16, 3)])
@pytest.mark.parametrize("prefix", [0, 1, 5])
def test_attention_fits_a_patch_grid(make, prefix):
    module, grid, leading = make().eval(), torch.randn(2, 16, 4, 4), torch.randn(2, prefix, 16)
    tokens = module(torch.cat([leading, grid.flatten(2).transpose(1, 2)], 1)).features
    assert torch.equal(tokens[:, :prefix], leading)
    torch.testing.assert_close(tokens[:, prefix:], module(grid).features.flatten(2).transpose(1, 2))


@pytest.mark.parametrize("side", [8, 16, 40])
def test_evaluation_images_match_torchvision(side):
    from torchvision.transforms.v2 import functional as vision

    images, mean, std = torch.randint(256, (3, 1, side, side), dtype=torch.uint8), [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    expected = vision.normalize(vision.resize(images.expand(-1, 3, -1, -1) / 255, [16, 16]), mean, std)
    torch.testing.assert_close(ImageTransform(16, mean, std, "both", 0.5).eval()(images), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("flip", "axes"), [("horizontal", [(), (2,)]), ("both", [(), (1,), (2,), (1, 2)])])
def test_each_training_image_is_mirrored_on_its_own(flip, axes):
    image = torch.randint(256, (3, 8, 8), dtype=torch.uint8)
    outputs = ImageTransform(8, [0] * 3, [1] * 3, flip, 1.0)(image.expand(60, -1, -1, -1))
    matches = torch.stack([(outputs - image.flip(axis) / 255).abs().amax((1, 2, 3)) < 1e-4 for axis in axes])
    assert matches.any(0).all() and matches.any(1).all()


def test_crops_stay_within_the_image_and_keep_enough_of_it():
    ramp = torch.linspace(0, 255, 64).round().to(torch.uint8).expand(50, 1, 64, 64)
    outputs = ImageTransform(32, [0], [1], "none", 0.49)(ramp)[:, 0, 0]
    widths = outputs[:, -1] - outputs[:, 0]
    assert 0.66 < widths.min() < 0.8 and widths.max() > 0.9
    assert (outputs.diff() > 0).all()
