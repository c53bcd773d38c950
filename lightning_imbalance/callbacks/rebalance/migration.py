"""Opens Rebalance's state of format 1, in which the offsets were kept apart from the weights."""

from typing import Any

import torch
from torch import nn


def from_format_1(state: dict[str, Any], module: nn.Module, callbacks: dict[str, Any]) -> dict[str, Any]:
    """Give today's state, and add the offsets to the loaded module's bias if its head has one."""
    decision, blend = state.get("decision", {}), state.get("blend", {})
    offsets, head = decision.get("offsets"), decision.get("head")
    origin = callbacks.get("Coordinator", {}).get("progress", {}).get("origin") or {}
    blended = origin.get("head") or "head"
    trained, folded = (
        {f"{blended}.{name}": own for name, own in blend.get(key, {}).items()} for key in ("trained", "blended")
    )
    layer = None if offsets is None else module.get_submodule(head)
    left = offsets
    if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer.bias is not None:
        name, bias = f"{head}.bias", layer.bias.data
        trained.setdefault(name, bias.to("cpu", copy=True))
        folded[name] = bias.add_(offsets.to(bias)).to("cpu", copy=True)
        left, head = torch.zeros_like(offsets), None
        for best in (other["best"] for other in callbacks.values() if "initial_weights" in other):  # an active loop's
            if (own := best.pop("offsets", None)) is not None:
                best["weights"][name] = best["weights"][name] + own
    return {
        "has_started": state.get("head", {}).get("is_done", True),
        "offset": offsets,
        "means": None,
        "tuned_at": -1 if decision.get("is_planned") else None,
        "fold": {"trained": trained, "folded": folded},
        "offsets": torch.zeros(()) if left is None else left,
        "offsets_layer": head,
    }
