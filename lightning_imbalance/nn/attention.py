"""Attention over a feature map ``(batch, channels, height, width)`` or a ViT's tokens ``(batch, tokens, channels)``."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_imbalance.core.statistics import PriorAware, padded_counts
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.functional.priors import frequency_weights


class Attended(NamedTuple):
    """What an attention module gives.

    Attributes:
        features: In the layout that came in. Class and register tokens are unchanged.
        attention: The spatial map, ``(batch, 1, height, width)``.
        pre_logits: The pre-classifier's logits, if there is one.
    """

    features: Tensor
    attention: Tensor
    pre_logits: Tensor | None = None


def as_grid(features: Tensor) -> Tensor:
    """Lay tokens out as a square map. The tokens too many for a square are taken to be the first, as in ViT."""
    if features.ndim == 4:
        return features
    side = math.isqrt(features.shape[1])
    return features[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))


def _in_layout_of(features: Tensor, grid: Tensor) -> Tensor:
    if features.ndim == 4:
        return grid
    patches = grid.flatten(2).transpose(1, 2)
    return torch.cat([features[:, : -patches.shape[1]], patches], dim=1)


class SpatialAttention(nn.Module):
    """``A = sigmoid(conv([mean over channels; max over channels]))``."""

    def __init__(self, kernel_size: int = 7) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, kernel_size, padding="same", bias=False)

    def forward(self, grid: Tensor) -> Tensor:
        """Give the map."""
        return self.conv(torch.stack([grid.mean(1), grid.amax(1)], dim=1)).sigmoid()


class CBAM(nn.Module):
    """The convolutional block attention module: channel attention, then spatial attention."""

    def __init__(self, channels: int, reduction: int = 16, kernel_size: int = 7) -> None:
        super().__init__()
        hidden = max(channels // reduction, 1)
        self.channel = nn.Sequential(
            nn.Linear(channels, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, channels, bias=False)
        )
        self.spatial = SpatialAttention(kernel_size)

    def forward(self, features: Tensor) -> Attended:
        """Reweight the features."""
        grid = as_grid(features)
        grid = grid * (self.channel(grid.mean((2, 3))) + self.channel(grid.amax((2, 3)))).sigmoid()[..., None, None]
        attention = self.spatial(grid)
        return Attended(_in_layout_of(features, grid * attention), attention)


class FrequencyAwareAttention(PriorAware):
    """WSFSA's attention, ``F' = F + gamma * w * (A * F)``, where w is larger for rarer classes.

    In training, w is the true class's weight. In evaluation it is the expectation under a pre-classifier, whose
    logits are returned so that they can be trained. Our callbacks give it the class counts. Without one, call
    :meth:`set_class_counts` before training.

    Args:
        channels: Those of the features.
        num_classes: The number of classes.
        alpha: The exponent in ``w_c = (N / n_c) ** alpha``.
        learn_alpha: Learn one exponent for each class.
        temperature: Divides the pre-classifier's logits before the expectation.
        train_weight: ``"expected"`` uses the expectation in training too, so that training matches evaluation.
        hidden: The width of the pre-classifier's hidden layer.
        kernel_size: That of the spatial attention.
        gamma: Its first value.

    Example:
        >>> attention = FrequencyAwareAttention(channels=8, num_classes=2).eval()
        >>> attention.set_class_counts(torch.tensor([90, 10]))
        >>> attention(torch.rand(4, 8, 5, 5)).features.shape
        torch.Size([4, 8, 5, 5])
    """

    class_counts: Tensor

    def __init__(
        self,
        channels: int,
        num_classes: int,
        alpha: float = 1.0,
        learn_alpha: bool = False,
        temperature: float = 1.0,
        train_weight: Literal["label", "expected"] = "label",
        hidden: int = 256,
        kernel_size: int = 7,
        gamma: float = 1.0,
    ) -> None:
        super().__init__()
        check_choice("train_weight", train_weight, ("label", "expected"))
        if not temperature > 0:
            raise ConfigurationError(f"`temperature` must be above 0, not {temperature}.")
        self.temperature = temperature
        self.train_weight = train_weight
        self.spatial = SpatialAttention(kernel_size)
        self.pre_classifier = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, num_classes))
        self.gamma = nn.Parameter(torch.tensor(float(gamma)))
        self.alpha = nn.Parameter(torch.full((num_classes,), float(alpha))) if learn_alpha else alpha
        self.register_statistic("class_counts", torch.ones(num_classes))

    def set_class_counts(self, counts: Tensor, drawn: Tensor | None = None) -> None:
        """Take the number of training examples in each class."""
        self.class_counts.copy_(padded_counts(counts, len(self.class_counts)))

    def class_weights(self) -> Tensor:
        """Give each class's weight, the largest being 1."""
        return frequency_weights(self.class_counts, self.alpha)

    def class_probabilities(self, pre_logits: Tensor) -> Tensor:
        """Give the p of ``sum_c p_c w_c``. No gradient flows back to the pre-classifier, which only classifies."""
        return (pre_logits.detach().float() / self.temperature).softmax(1)

    def forward(self, features: Tensor, labels: Tensor | None = None) -> Attended:
        """Strengthen the attended features. ``labels`` are used in training mode only."""
        grid = as_grid(features)
        pre_logits = self.pre_classifier(grid.mean((2, 3)))
        if labels is not None and self.training and self.train_weight == "label":
            weight = self.class_weights()[labels]
        else:
            weight = (self.class_probabilities(pre_logits) * self.class_weights()).sum(1)
        attention = self.spatial(grid)
        grid = grid * (1 + self.gamma * weight[:, None, None, None] * attention).to(grid.dtype)
        return Attended(_in_layout_of(features, grid), attention, pre_logits)
