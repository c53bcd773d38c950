"""Plain ``torch.nn`` modules, usable without Lightning."""

from lightning_imbalance.core.decision import DecisionRule
from lightning_imbalance.nn.attention import CBAM, FrequencyAwareAttention
from lightning_imbalance.nn.crf import CRF
from lightning_imbalance.nn.decision import WithDecisionRule
from lightning_imbalance.nn.heads import CosineHead
from lightning_imbalance.nn.label_set_losses import AsymmetricLoss, DistributionBalancedLoss
from lightning_imbalance.nn.losses import BalancedSoftmaxLoss, ClassBalancedLoss, FocalLoss, LDAMLoss, PriorAwareLoss
from lightning_imbalance.nn.tuned_crf import TunedCRF

__all__ = [
    "CBAM",
    "CRF",
    "AsymmetricLoss",
    "BalancedSoftmaxLoss",
    "ClassBalancedLoss",
    "CosineHead",
    "DecisionRule",
    "DistributionBalancedLoss",
    "FocalLoss",
    "FrequencyAwareAttention",
    "LDAMLoss",
    "PriorAwareLoss",
    "TunedCRF",
    "WithDecisionRule",
]
