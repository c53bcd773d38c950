"""Writes api.md from the docstrings of the public names."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docstring_parser import DocstringStyle, parse

import lightning_imbalance as li
from lightning_imbalance import active, metrics, nn
from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.modules.base import TaskModule
from lightning_imbalance.modules.classifier import Classifier

# Hooks of Lightning and of the parts, which users do not call, are left out.
METHODS = ("predict", "fit", "forward", "nll", "decode", "marginals", "decide", "log_probabilities", "threshold",
           "attention_maps", "update", "scores", "set_class_counts", "class_names")  # fmt: skip


def reference() -> str:
    """Give the whole page."""
    groups = {
        package.__name__: [getattr(package, name) for name in package.__all__] for package in (li, nn, metrics, active)
    }
    groups["Base classes, for their arguments"] = [TaskModule, Classifier, SplitDataModule]
    blocks = ["# API reference", "`make api` writes this page from the docstrings."]
    for title, members in groups.items():
        blocks.append(f"## {title}")
        for member in members:
            if inspect.isclass(member) or inspect.isfunction(member):
                blocks += [f"### {member.__name__}", *_described(member, member.__name__), *_methods(member)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _described(member: Any, name: str) -> Iterator[str]:
    docstring = parse(inspect.cleandoc(member.__doc__ or ""), DocstringStyle.GOOGLE)
    yield f"`{name}{_arguments(member)}`"
    yield _markdown(docstring.description or "")
    for kind, heading in (("param", "Argument"), ("attribute", "Attribute")):
        rows = [
            f"| `{p.arg_name}` | {_markdown(p.description or '', ' ')} |" for p in docstring.params if p.args[0] == kind
        ]
        yield "\n".join([f"| {heading} | Meaning |", "| --- | --- |", *rows]) if rows else ""
    yield f"Returns: {_markdown(docstring.returns.description or '')}" if docstring.returns else ""


def _methods(owner: Any) -> Iterator[str]:
    for name, member in vars(owner).items():
        if name in METHODS and member.__doc__ and (hasattr(member, "__get__") or inspect.isfunction(member)):
            yield from _described(member, f"{owner.__name__}.{name}")


def _arguments(member: Any) -> str:
    function = member.__init__ if inspect.isclass(member) else member
    if not inspect.isfunction(function) or not function.__module__.startswith(li.__name__):
        return ""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"({', '.join(str(parameter) for parameter in parameters if parameter.name != 'self')})"


def _markdown(text: str, line_break: str = "\n") -> str:
    text = re.sub(r":\w+:`(?:~[\w.]+\.)?([\w.]+)`", r"`\1`", text.strip()).replace("``", "`")
    return re.sub(r"\n{3,}", "\n\n", text).replace("\n", line_break)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), "utf-8")
