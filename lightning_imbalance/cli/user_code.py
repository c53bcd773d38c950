"""Digests the source of the user's own classes in a config, so that a change to it makes a run stale."""

import ast
import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def source_digest(config: str) -> str:
    """Digest the module of each ``class_path``, and the modules that those import, unless they are installed ones."""
    sources: dict[str, bytes] = {}
    pending = [(path.rpartition(".")[0], True) for path in re.findall(r"class_path: ([\w.]+)", config)]
    while pending:
        name, is_named = pending.pop()
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        is_installed = any(folder in file.parents for folder in _INSTALLED)
        is_ours = name.partition(".")[0] == "lightning_imbalance"
        if name not in sources and file.suffix == ".py" and not is_ours and (is_named or not is_installed):
            sources[name] = file.read_bytes()
            pending += [(other, False) for other in _imports(sources[name], sys.modules[name]) if not is_installed]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


def _imports(source: bytes, module: ModuleType) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            yield (base := resolve_name("." * node.level + (node.module or ""), module.__package__))
            yield from (f"{base}.{alias.name}" for alias in node.names)
