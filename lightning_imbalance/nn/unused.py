"""Finds the parameters that play no part in an encoder's output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_imbalance.core.modes import evaluating


def freeze_unused(encoder: nn.Module, run: Callable[[], Tensor]) -> list[nn.Parameter]:
    """Freeze and list those that ``run`` gives no gradient, such as a pooler's. DDP would take them for a fault."""
    with evaluating(encoder), torch.inference_mode(False), torch.enable_grad():
        pending: list[Any] = [run().grad_fn]
    nodes = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    used = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    # Which of a mixture's experts run depends on the input.
    unused = [own for name, own in encoder.named_parameters() if id(own) not in used and "expert" not in name]
    return [own.requires_grad_(False) for own in unused if own.requires_grad]  # type: ignore[misc]
