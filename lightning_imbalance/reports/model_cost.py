"""What a model costs to run (WSFSA's Table 3)."""

import torch
from torch import Tensor, nn
from torch.utils.benchmark import Timer
from torch.utils.flop_counter import FlopCounterMode

from lightning_imbalance.core.modes import evaluating


def model_cost(model: nn.Module, batch: Tensor) -> dict[str, float | str]:
    """Count a model's parameters and its FLOPs for one example, and time it on ``batch``.

    A multiply-add counts as two FLOPs. The latency is the median time of a batch, divided by its size.
    """
    with evaluating(model):
        # Without gradients, attention layers may take a fused path that the counter cannot see into.
        with torch.enable_grad(), FlopCounterMode(display=False) as counter:
            model(batch[:1])
        timer = Timer("model(batch)", globals={"model": model, "batch": batch}, num_threads=torch.get_num_threads())
        seconds = timer.blocked_autorange(min_run_time=1.0).median
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "flops_per_example": counter.get_total_flops(),
        "milliseconds_per_example": round(1000 * seconds / len(batch), 4),
        "batch_size": len(batch),
        "device": str(batch.device),
    }
