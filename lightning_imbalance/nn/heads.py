"""Heads for classifiers and taggers."""

from torch import Tensor, nn
from torch.nn import functional as F

from lightning_imbalance.core.protocols import UNLABELLED


class CosineHead(nn.Linear):
    """Scores each class by ``scale * cos(features, class weight)``, as LDAM requires."""

    def __init__(self, in_features: int, num_classes: int, scale: float = 30.0) -> None:
        super().__init__(in_features, num_classes, bias=False)
        self.scale = scale

    def forward(self, features: Tensor) -> Tensor:
        """Give the logits."""
        return self.scale * F.linear(F.normalize(features, dim=-1), F.normalize(self.weight, dim=-1))


class IndependentTags(nn.Module):
    """A softmax for each word alone, behind the same methods as :class:`CRF`."""

    def nll(self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None) -> Tensor:
        """Give each sequence's negative log-likelihood, over its labelled words."""
        tags = tags if mask is None else tags.where(mask, UNLABELLED)
        return F.cross_entropy(emissions.transpose(1, 2), tags, reduction="none", ignore_index=UNLABELLED).sum(1)

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Give each word's best tag, with -100 where the mask is false."""
        return emissions.argmax(2) if mask is None else emissions.argmax(2).where(mask, UNLABELLED)

    def marginals(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Give each word's tag probabilities, zero where the mask is false."""
        return emissions.softmax(2) if mask is None else emissions.softmax(2) * mask[..., None]


HEADS = {"linear": nn.Linear, "cosine": CosineHead}
