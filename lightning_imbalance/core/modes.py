"""Runs a module outside its training step, and leaves it as it was."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

_MOST_COPIED = 2**24  # a larger tensor is data or a table, which a step does not change


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Switch off dropout and gradients, then give each submodule its own mode back."""
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for submodule, mode in modes:
            submodule.training = mode


@contextmanager
def without_side_effects(root: nn.Module) -> Iterator[None]:
    """Undo whatever running a module does to its attributes: its lists, metrics, buffers, modes and hooks."""
    # A lazy layer changes its class when it first runs, which cannot be undone.
    layers = [layer for layer in root.modules() if not isinstance(layer, LazyModuleMixin | torch.jit.ScriptModule)]
    attributes = [dict(vars(layer)) for layer in layers]
    trainable = [(parameter, parameter.requires_grad) for parameter in root.parameters()]
    try:
        for layer in layers:
            vars(layer).update(_stand_in(vars(layer)))
        yield
    finally:
        for layer, own in zip(layers, attributes, strict=True):
            vars(layer).clear()
            vars(layer).update(own)
        for parameter, requires_grad in trainable:
            parameter.requires_grad = requires_grad


def _stand_in(value: Any) -> Any:
    if type(value) is Tensor and not value.requires_grad and value.numel() <= _MOST_COPIED:
        return value.clone()
    if type(value) in (dict, defaultdict, OrderedDict):
        duplicate = value.copy()
        duplicate.update({key: _stand_in(item) for key, item in value.items()})
        return duplicate
    return value.copy() if type(value) in (list, set, deque, Counter) else value
