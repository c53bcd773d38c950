"""The shapes in which logits come."""

import torch
from torch import Tensor


def two_columns(logits: Tensor) -> Tensor:
    """Turn a binary model's single logit into one for each class."""
    if logits.ndim > 1 and logits.shape[-1] > 1:
        return logits
    positive = logits.reshape(-1, 1).clamp(-50, 50)  # a saturated sigmoid gives infinity, which softmax cannot take
    return torch.cat([torch.zeros_like(positive), positive], dim=1)
