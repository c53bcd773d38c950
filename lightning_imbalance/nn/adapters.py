"""Low-rank adapters (LoRA, https://arxiv.org/abs/2106.09685) in any encoder, through peft."""

import math
import warnings

import torch
from torch import Tensor, nn

from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.extras import require


def add_adapters(encoder: nn.Module, rank: int, depth: float) -> None:
    """Adapt the last share ``depth`` of the trainable linear and convolutional layers, and freeze all else."""
    if rank < 1 or not 0 < depth <= 1:
        raise ConfigurationError(f"`lora_rank` must be 1 or more and `lora_depth` in (0, 1], not {rank} and {depth}.")
    peft = require("peft", "text")
    if not (names := [name for name, layer in encoder.named_modules() if _takes_adapter(layer)]):
        raise ConfigurationError("The encoder has no trainable linear or convolutional layer to put adapters in.")
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names[-math.ceil(depth * len(names)) :])
    # With its own random numbers, so that a seed gives the same batches with adapters as without.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself, for GPT-2's layers
        peft.inject_adapter_in_model(config, encoder)


def merge_adapters(encoder: nn.Module) -> None:
    """Add each adapter into its layer's weight, and take it out."""
    kind = require("peft", "text").tuners.lora.LoraLayer
    for name, layer in list(encoder.named_modules()):
        if isinstance(layer, kind):
            layer.merge()
            encoder.set_submodule(name, layer.get_base_layer())


def is_adapter(name: str) -> bool:
    """Tell whether an entry of a ``state_dict`` belongs to an adapter."""
    return ".lora_" in name


def changes_output(state: dict[str, Tensor]) -> bool:
    """Tell whether the adapters in a ``state_dict`` have been trained. Each one's second factor starts at zero."""
    return any(value.any() for name, value in state.items() if ".lora_B." in name)


def _takes_adapter(layer: nn.Module) -> bool:
    # Subclasses pad or scale in ways that an adapter would miss. Conv1D is GPT-2's linear layer.
    is_plain = type(layer) in (nn.Linear, nn.Conv2d) or type(layer).__name__ == "Conv1D"
    return is_plain and getattr(layer, "groups", 1) == 1 and layer.weight.requires_grad  # type: ignore[return-value]
