"""A linear head that needs no training: it gives each example to the class whose mean is nearest."""

import math

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional as F

_WHITENING = 0.3  # the share of the covariance that is measured; the rest is taken to be a sphere
_SMOOTHING = 0.1  # without it, classes that do not overlap would call for an infinite scale
_LARGEST_NORM = 3.0  # of a class's weights: they multiply the gradient of every layer below


def class_mean_head(features: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Give the weight and bias of linear discriminant analysis, for classes of equal size.

    Up to a term that all classes share, the logits are ``-scale * d(x, mean_c) ** 2 / 2``, where d is the Mahalanobis
    distance under the shrunk covariance within classes. The scale is the one that fits the labels best. A class
    without examples is placed at the centre.

    Example:
        >>> features, labels = torch.tensor([[0.0], [1], [4], [5]]), torch.tensor([0, 0, 1, 1])
        >>> weight, bias = class_mean_head(features, labels, 2)
        >>> F.linear(torch.tensor([[2.4], [2.6]]), weight, bias).argmax(1).tolist()
        [0, 1]
    """
    centre = features.mean(0)
    features = features - centre
    sizes = torch.bincount(labels, minlength=num_classes)
    means = features.new_zeros(num_classes, len(centre)).index_add_(0, labels, features) / sizes.clamp(min=1)[:, None]
    residuals = features - means[labels]
    spread = residuals.T @ residuals
    spread *= _WHITENING / spread.diag().mean().clamp(min=1e-20)
    weight = torch.linalg.solve(spread + (1 - _WHITENING) * torch.eye(len(centre)), means.T).T
    bias = -(weight * means).sum(1) / 2
    logits = F.linear(features, weight, bias)
    largest = _LARGEST_NORM / float(weight.norm(dim=1).mean().clamp(min=1e-20))

    def loss(log_share: float) -> float:
        return float(F.cross_entropy(logits * (largest * math.exp(log_share)), labels, label_smoothing=_SMOOTHING))

    scale = largest * math.exp(minimize_scalar(loss, bounds=(-20, 0), options={"xatol": 0.01}).x)
    return scale * weight, scale * (bias - weight @ centre)
