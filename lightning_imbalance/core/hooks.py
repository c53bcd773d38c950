"""Forward hooks that stay on a user's module for a whole fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_imbalance.core.logits import shaped_like


class LastingHook:
    """A hook that is idle until it is given something. Copies of it, as in an EMA model, stay idle."""

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    @contextmanager
    def attached_to(self, module: nn.Module) -> Iterator[None]:
        """Put it on a submodule for a while."""
        torch.compiler.reset()  # code that was compiled without the hook would never call it, and the reverse
        try:
            with module.register_forward_hook(self):
                yield
        finally:
            torch.compiler.reset()


class KeepsOutputs(LastingHook):
    """Adds each output to ``outputs``, if that is a list."""

    outputs: list[Any] | None = None

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.outputs is not None:
            self.outputs.append(output)


class KeepsInput(LastingHook):
    """Adds each input to ``inputs``, if that is a list and gradients are being recorded."""

    inputs: list[Tensor] | None = None

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.inputs is not None and args and torch.is_grad_enabled():
            self.inputs.append(args[0].detach())


class ShiftsLogits(LastingHook):
    """Adds ``shift``, if there is one, to each row of a last layer's output."""

    shift: Tensor | None = None

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.shift is None or not isinstance(output, Tensor) or not output.ndim:  # under DDP, the root gives a loss
            return None
        return output + shaped_like(self.shift[None], output)
