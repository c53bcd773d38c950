"""Writes a decision into a model's weights, and takes it out again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass
class Fold:
    """The parameters that hold a decision, by name and on the CPU: as they were trained, and as they are with it."""

    trained: dict[str, Tensor] = field(default_factory=dict)
    folded: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def into(cls, module: nn.Module, changes: Mapping[str, Callable[[Tensor], Tensor]]) -> "Fold":
        """Pass each named parameter through its function."""
        fold = cls()
        for name, change in changes.items():
            parameter = module.get_parameter(name).data
            fold.trained[name] = parameter.to("cpu", copy=True)
            fold.folded[name] = parameter.copy_(change(fold.trained[name])).to("cpu", copy=True)
        return fold

    def is_in(self, module: nn.Module) -> bool:
        """Tell whether a module's weights still hold it."""
        return bool(self.folded) and len(self._untouched(module)) == len(self.folded)

    def undo(self, module: nn.Module) -> None:
        """Put back the trained values, except where someone has set others since."""
        for name, parameter in self._untouched(module).items():
            parameter.data.copy_(self.trained[name])

    def _untouched(self, module: nn.Module) -> dict[str, Tensor]:
        found = {name: parameter for name, parameter in module.named_parameters() if name in self.folded}
        return {name: own for name, own in found.items() if torch.equal(own.cpu(), self.folded[name].to(own.dtype))}
