"""How a module's training weights the classes: through its loss, and through the draws."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_imbalance.bridge.plan import Plan
from lightning_imbalance.protocols import TunesItsDecision


def learnt_prior(module: nn.Module, plan: Plan, num_classes: int) -> Tensor:
    """Give the class shares, up to a factor, that this epoch's draws and the loss teach the module."""
    if isinstance(module, TunesItsDecision):
        return module.learnt_prior().cpu()
    if weighted_loss(module) is not None:
        return torch.ones(num_classes)
    drawn = plan.expected_draws().float()
    return F.pad(drawn, (0, num_classes - len(drawn)))


def weighted_loss(root: nn.Module) -> str | None:
    """Name the first loss among the submodules that weights the classes unequally."""
    return next((name for name, module in root.named_modules() if _has_class_weights(module)), None)


def _has_class_weights(module: nn.Module) -> bool:
    if not any(kind.__name__.endswith("Loss") for kind in type(module).__mro__):
        return False
    for name in ("weight", "weights", "class_weight", "class_weights", "alpha", "pos_weight"):
        weights = getattr(module, name, None)
        if isinstance(weights, Tensor) and not isinstance(weights, nn.Parameter):
            neutral = 1 if name == "pos_weight" else weights.max()
            if (weights != neutral).any():
                return True
    return False
