"""Faster float32 inference on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_FEWEST_PRODUCTS = 10_000_000  # below this, setting a convolution up costs more than it saves


class LinearAsConvolution(TorchFunctionMode):
    """Runs large linear layers as 1 x 1 convolutions, where no gradient is needed.

    PyTorch gives the first to MKL, which leaves much of an AMD processor idle, and the second to oneDNN.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and _gains(*args[:2]):
            inputs, weight, *bias = args
            pixels = inputs.reshape(1, -1, 1, weight.shape[1]).permute(0, 3, 1, 2)
            outputs = F.conv2d(pixels, weight[:, :, None, None], *bias)
            return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], len(weight))
        return function(*args, **(kwargs or {}))


def _gains(inputs: Tensor, weight: Tensor) -> bool:
    return (
        inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and weight.ndim == 2
        and not (torch.is_grad_enabled() or inputs.is_nested)
        and inputs.numel() * len(weight) >= _FEWEST_PRODUCTS
    )
