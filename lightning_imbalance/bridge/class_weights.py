"""Finds class weights in a stranger's loss."""

from torch import Tensor, nn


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
