"""Finds the logits of a module that we did not write, during its own training step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from lightning_imbalance.errors import ConfigurationError, some_of
from lightning_imbalance.functional.logits import two_columns

LogitsExtractor = Callable[[nn.Module, Any, Any], Tensor]
"""Called as ``extractor(module, batch, outputs)`` after each training step."""

_ADVICE = (
    'Return {"loss": loss, "logits": logits} from training_step, or pass `logits=` to the callback with the name of '
    "the submodule that gives them, or with a function (module, batch, outputs) -> logits."
)
_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "ToCopy", "Alias")


def tensors_in(output: Any) -> list[Tensor]:
    """List the tensors that might be logits in a module's output."""
    if isinstance(output, Tensor):
        return [output]
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(named, Tensor):
        return [named]
    values = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    return [value for value in values if isinstance(value, Tensor)]


@dataclass
class Origin:
    """Where a module's logits appear.

    Attributes:
        names: The submodules that return them, from the outermost call to the innermost.
        width: Their number of columns.
        activated: Whether they have been through a sigmoid or softmax.
        head: The innermost submodule whose whole output is the logits, before any activation, if there is one.
    """

    names: list[str]
    width: int
    activated: bool = False
    head: str | None = None

    def pick(self, output: Any) -> Tensor | None:
        """Take the logits, shaped ``(batch, classes)``, from the output of one of the submodules."""
        for tensor in tensors_in(output):
            if _width(tensor) == self.width:
                logits = tensor.detach().reshape(len(tensor), self.width)
                if self.activated:
                    logits = logits.logit() if self.width == 1 else logits.log()
                return two_columns(logits)
        return None


class LogitsReader:
    """Reads each training step's logits: from an extractor, from ``outputs["logits"]``, or through a forward hook.

    The first step runs with a hook on every submodule, to find the one that matters. Later steps have a single hook.
    Unless the logits are ``needed``, there is only that search, and it may come up empty.
    """

    def __init__(
        self, module: nn.Module, source: str | LogitsExtractor | None, origin: Origin | None, needed: bool
    ) -> None:
        self.origin = origin
        self._needed = needed
        self._module = module
        self._source = source
        self._hooks = ExitStack()
        self._search: _Search | None = None
        self._listener: _Listener | None = None
        self.has_searched = origin is not None
        if isinstance(source, str) and source not in dict(module.named_modules()):
            children = some_of(name for name, _ in module.named_modules() if name)
            raise ConfigurationError(f"`logits={source!r}` is not a submodule. The module has {children}.")
        if origin is not None and needed:
            self._listen(origin)

    def before_step(self) -> None:
        """Get ready to see one training step."""
        if not self.has_searched:
            self._hooks.close()
            self._search = self._hooks.enter_context(_searching(self._module))
        elif self._listener is not None:
            self._listener.outputs = []

    def after_step(self, batch: Any, outputs: Any, size: int, num_classes: int) -> Tensor | None:
        """Give the step's logits, or ``None`` if it skipped its batch."""
        given = self._given_logits(batch, outputs)
        if self._search is not None:
            search, self._search = self._search, None
            self._hooks.close()
            if given is None and not search.calls and (self._needed or not outputs):
                return None
            return self._settle(search, given, size, num_classes)
        if given is not None or self._listener is None:
            return given
        assert self.origin is not None
        seen, self._listener.outputs = self._listener.outputs, None
        return self.origin.pick(seen[0]) if seen else None

    def close(self) -> None:
        """Remove every hook."""
        self._hooks.close()

    def _given_logits(self, batch: Any, outputs: Any) -> Tensor | None:
        logits: Tensor | None
        if callable(self._source):
            logits = self._source(self._module, batch, outputs)
        else:
            logits = outputs.get("logits") if self._source is None and isinstance(outputs, Mapping) else None
        return None if logits is None else two_columns(logits.detach())

    def _settle(self, search: "_Search", given: Tensor | None, size: int, num_classes: int) -> Tensor | None:
        self.has_searched = True
        found = search.candidates(size, num_classes, self._source if isinstance(self._source, str) else None)
        if given is not None:
            # No hook is needed now, but scoring outside a training step will want to know the submodule.
            same = [origin for origin, output in found if _equal(origin.pick(output), given)]
            self.origin = same[0] if same else None
            return given
        if not self._needed:
            self.origin = found[0][0] if len(found) == 1 else None
            return None
        if len(found) != 1:
            places = some_of(origin.names[0] or "forward" for origin, _ in found)
            problem = f"several outputs could be them, from {places}" if found else "no submodule returned them"
            raise ConfigurationError(
                f"Cannot find the logits, shaped ({size}, {num_classes}), in training_step: {problem}. {_ADVICE}"
            )
        self.origin, output = found[0]
        self._listen(self.origin)
        return self.origin.pick(output)

    def _listen(self, origin: Origin) -> None:
        # Code that was compiled without the hook would never call it, and the reverse after the fit.
        torch.compiler.reset()
        self._hooks.callback(torch.compiler.reset)
        self._listener = _Listener()
        self._hooks.enter_context(self._module.get_submodule(origin.names[0]).register_forward_hook(self._listener))


class _Listener:
    """A forward hook that keeps the outputs of one step. Copies of it, as in an EMA model, keep nothing."""

    def __init__(self) -> None:
        self.outputs: list[Any] | None = None

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.outputs is not None:
            self.outputs.append(output)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


@dataclass(eq=False)
class _Call:
    name: str
    module: nn.Module
    output: Any = None
    inner: list["_Call"] = field(default_factory=list)


class _Search:
    """The tree of submodule calls in one step."""

    def __init__(self, module: nn.Module) -> None:
        self.calls: list[_Call] = []
        self._module = module
        self._open: list[_Call] = []

    def enter(self, name: str, module: nn.Module) -> None:
        call = _Call(name, module)
        (self._open[-1].inner if self._open else self.calls).append(call)
        self._open.append(call)

    def leave(self, output: Any) -> None:
        self._open.pop().output = output

    def candidates(self, size: int, num_classes: int, name: str | None) -> list[tuple[Origin, Any]]:
        """List the outermost outputs that look like this batch's logits, each with where it came from."""

        def exact(call: _Call, width: int) -> bool:
            return width == num_classes or (width == 1 and num_classes <= 2)

        def wide(call: _Call, width: int) -> bool:
            return (exact(call, width) or width > num_classes) and name in (None, call.name)

        found = [] if name is not None else _outermost(self.calls, size, exact)
        if not found:
            found = _outermost(self.calls, size, wide)
            # The highest classes may be absent from training. Wider outputs may be features too, so accept only
            # the last, and only if no parameter is left that could have turned it into logits.
            found = found[:1] if name is not None else found[-1:] if self._every_parameter_ran() else []
        return [(_origin_of(call, tensor), call.output) for call, tensor in found]

    def _every_parameter_ran(self) -> bool:
        # Under DDP the whole training step is one call of the module, which returns the loss.
        steps = [call for call in self.calls if call.module is self._module and not _has_columns(call.output)]
        calls = [inner for call in self.calls for inner in (call.inner if call in steps else [call])]
        ran = {id(parameter) for call in calls for parameter in call.module.parameters()}
        return all(id(parameter) in ran for parameter in self._module.parameters() if parameter.requires_grad)


@contextmanager
def _searching(root: nn.Module) -> Iterator[_Search]:
    search = _Search(root)
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for name, module in root.named_modules():
            # Modules without parameters, such as losses, metrics and activations, do not make logits.
            if next(module.parameters(), None) is not None and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(lambda m, _, name=name: search.enter(name, m)))
                hooks.enter_context(module.register_forward_hook(lambda m, _, output: search.leave(output)))
        yield search


def _outermost(calls: list[_Call], size: int, fits: Callable[[_Call, int], bool]) -> list[tuple[_Call, Tensor]]:
    found = []
    for call in calls:
        tensors = [t for t in tensors_in(call.output) if _width(t) and len(t) == size and fits(call, _width(t))]
        found += [(call, tensor) for tensor in tensors] or _outermost(call.inner, size, fits)
    return found


def _origin_of(call: _Call, tensor: Tensor) -> Origin:
    chain = [call]
    while chain[-1].inner:
        chain.append(chain[-1].inner[-1])
    returning = takewhile(lambda link: any(output is tensor for output in tensors_in(link.output)), chain)
    origin = Origin([link.name for link in returning], _width(tensor), _is_activated(tensor))
    origin.head = next((link.name for link in reversed(chain) if _is_source(link.output, origin.pick(tensor))), None)
    return origin


def _is_source(output: Any, logits: Tensor | None) -> bool:
    """Tell whether an output is a bare tensor that gives the same probabilities as the logits."""
    if logits is None or not isinstance(output, Tensor) or not _width(output) or _is_activated(output):
        return False
    own = two_columns(output.detach().reshape(len(output), -1))
    tolerance = 0.01 if output.dtype.itemsize < 4 else 1e-4
    return own.shape == logits.shape and own.float().softmax(1).allclose(logits.float().softmax(1), atol=tolerance)


def _is_activated(tensor: Tensor) -> bool:
    node: Any = tensor.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("Sigmoid", "Softmax"))


def _width(tensor: Tensor) -> int:
    """Count the columns of a tensor that could be logits; 0 for any other."""
    if not tensor.is_floating_point() or tensor.ndim == 0 or any(side != 1 for side in tensor.shape[2:]):
        return 0
    return tensor.shape[1] if tensor.ndim > 1 else 1


def _has_columns(output: Any) -> bool:
    return any(_width(tensor) for tensor in tensors_in(output))


def _equal(first: Tensor | None, second: Tensor) -> bool:
    return first is not None and first.shape == second.shape and torch.equal(first.float(), second.float())
