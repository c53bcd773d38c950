"""Finds where a user's module gives its logits, from a trace of one step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_imbalance.functional.logits import two_columns

LogitsExtractor = Callable[[nn.Module, Any, Any], Tensor]
"""Called as ``extractor(module, batch, outputs)`` after each training step."""

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "ToCopy", "Alias")


class LogitsSource(NamedTuple):
    """The submodule that returns the logits, their columns, and whether they went through a sigmoid or softmax."""

    name: str
    width: int
    activated: bool = False
    multi_label: bool = False

    def pick(self, output: Any) -> Tensor | None:
        """Take the logits, shaped ``(batch, classes)``, from that submodule's output."""
        for tensor in _tensors_in(output):
            if width_of(tensor) == self.width:
                logits = tensor.detach().reshape(len(tensor), self.width)
                if self.activated:
                    logits = logits.float().logit() if self.width == 1 or self.multi_label else logits.float().log()
                return two_columns(logits)
        return None


@dataclass(eq=False)
class Call:
    """One call of a submodule, with the calls that it made."""

    name: str
    module: nn.Module
    output: Any = None
    inner: list["Call"] = field(default_factory=list)

    def backwards(self) -> Iterator["Call"]:
        """Go through this call and those within it, the last to return first."""
        yield self
        for call in reversed(self.inner):
            yield from call.backwards()

    def last_layer(self, width: int) -> str | None:
        """Name the outermost submodule here that returns a bare tensor of logits, before any activation."""
        for call in self.backwards():
            if isinstance(output := call.output, Tensor) and output.ndim:
                activated = _made_by(output).startswith(("Sigmoid", "Softmax", "LogS"))
                if width in (width_of(output), *output.shape[1:2], *output.shape[1:][-1:]) and not activated:
                    return call.name
        return None


@contextmanager
def traced(root: nn.Module) -> Iterator[Call]:
    """Record the tree of calls. Modules without parameters, such as losses and activations, make no logits."""
    stack = [Call("", root)]

    def enter(name: str, module: nn.Module) -> None:
        stack[-1].inner.append(call := Call(name, module))
        stack.append(call)

    def leave(_: nn.Module, __: Any, output: Any) -> None:
        stack.pop().output = output

    with ExitStack() as hooks:
        for name, module in root.named_modules():
            if next(module.parameters(), None) is not None and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(lambda m, _, name=name: enter(name, m)))
                hooks.enter_context(module.register_forward_hook(leave))
        yield stack[0]


def find_logits(
    trace: Call, size: int | None, num_classes: int, name: str | None = None
) -> list[tuple[LogitsSource, Call]]:
    """List the outermost outputs that could be a batch's logits, or those of the submodule ``name``."""

    def outermost(calls: list[Call], fits: Callable[[Call, int], bool]) -> Iterator[tuple[Call, Tensor]]:
        for call in calls:
            tensors = [
                t
                for t in _tensors_in(call.output)
                if width_of(t) and len(t) % (size or 1) == 0 and fits(call, width_of(t))
            ]
            yield from [(call, tensor) for tensor in tensors] or outermost(call.inner, fits)

    def has_a_column_each(call: Call, width: int) -> bool:
        return name in (None, call.name) and (width == num_classes or (width == 1 and num_classes <= 2))

    found = list(outermost(trace.inner, has_a_column_each))
    if not found:
        # The model may have other classes than the data. Features look no different, so accept only the last
        # output, and only if no parameter is left that could have turned it into logits.
        found = list(outermost(trace.inner, lambda call, _: name in (None, call.name)))
        found = found[:1] if name is not None else found[-1:] if _every_parameter_ran(trace) else []
    found = [(call, tensor) for call, tensor in found if tensor.requires_grad] or found  # not a teacher's
    firsts = {call.name: call for call, _ in reversed(found)}  # a step may run the model on several views
    found = [(call, tensor) for call, tensor in found if call is firsts[call.name]]
    return [(LogitsSource(call.name, width_of(tensor), _is_activated(tensor)), call) for call, tensor in found]


def width_of(tensor: Tensor) -> int:
    """Count the columns of a tensor that could be logits; 0 for any other."""
    if not tensor.is_floating_point() or tensor.ndim == 0 or any(side != 1 for side in tensor.shape[2:]):
        return 0
    return tensor.shape[1] if tensor.ndim > 1 else 1


def shaped_like(logits: Tensor, output: Tensor) -> Tensor:
    """Lay ``(rows, width)`` logits over a last layer's output, which may have more axes, such as one of tokens."""
    rows, width = logits.shape
    further = [1] * (output.ndim - 2)
    shape = (
        [rows]
        if output.ndim == 1
        else [rows, *further, width]
        if output.shape[-1] == width
        else [rows, width, *further]
    )
    return logits.to(output).view(shape).expand_as(output)


def looks_like_probabilities(values: Tensor, multi_label: bool = False) -> bool:
    """Tell whether values lie between 0 and 1, and in several columns of classes sum to 1."""
    rows = values.detach().float().reshape(values.numel() if multi_label else len(values), -1)
    return bool(((rows >= 0) & (rows <= 1)).all() and (rows.shape[1] == 1 or ((rows.sum(1) - 1).abs() < 0.02).all()))


def _tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(named, Tensor):
        return [named]
    values = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    return [value for value in values if isinstance(value, Tensor)]


def _every_parameter_ran(trace: Call) -> bool:
    ran = {id(parameter) for call in trace.inner for parameter in call.module.parameters()}
    return all(id(parameter) in ran for parameter in trace.module.parameters() if parameter.requires_grad)


def _is_activated(tensor: Tensor) -> bool:
    if tensor.grad_fn is None:
        return width_of(tensor) > 1 and looks_like_probabilities(tensor)
    return _made_by(tensor).startswith(("Sigmoid", "Softmax"))


def _made_by(tensor: Tensor) -> str:
    node: Any = tensor.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return "" if node is None else node.name()
