"""Bundled recipes: finds them by name, and puts them together.

A recipe is a LightningCLI config whose first line, a comment, describes it. It may also have these keys:

- ``extends``: a recipe that is read first.
- ``only_for``: the model classes that it fits.
- ``method_options``: new values for arguments that the chosen method's recipe gives its callbacks.
- ``defaults_for``: settings for each of some tasks, which hold unless any other recipe or flag says otherwise.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from lightning_imbalance.cli.class_names import names_as_text, restore_names
from lightning_imbalance.errors import ConfigurationError

KINDS = ("tasks", "methods", "overlays")
OWN_KEYS = ("extends", "only_for", "method_options", "defaults_for")
_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a checkout beside it.
_ROOT = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


@dataclass
class Recipe:
    """A config file, bundled or the user's."""

    name: str
    path: Path
    content: dict[str, Any]

    @property
    def is_task(self) -> bool:
        """Whether it is a bundled task, which has to be read before anything that overlays it."""
        return self.path.parent == _ROOT / "tasks"

    def as_argument(self) -> str:
        """Give it in a form that LightningCLI reads."""
        had_misread_names = restore_names(self.path.read_bytes(), self.content)
        if _ROOT not in self.path.parents and not (self.content.keys() & OWN_KEYS or had_misread_names):
            return f"--config={self.path}"
        return "--config=" + json.dumps({key: value for key, value in self.content.items() if key not in OWN_KEYS})


def bundled() -> dict[str, Path]:
    """List the bundled recipes."""
    return {path.stem: path for kind in KINDS for path in sorted((_ROOT / kind).glob("*.yaml"))}


def expand(args: list[str]) -> tuple[list[str], list[str]]:
    """Replace recipes' names among the arguments with their contents. Also give the names, for the run's folder."""
    items: list[str | Recipe] = []
    names = []
    remaining = iter(args)
    for arg in remaining:
        flag, has_value, value = arg.partition("=")
        if flag in ("--config", "-c"):
            recipes = list(_load(value if has_value else next(remaining, "")))
            items += recipes
            names.append(recipes[-1].path.stem)
        else:
            items.append(arg)
    recipes = [item for item in items if isinstance(item, Recipe)]
    _check_fit(recipes)
    _apply_method_options(recipes)
    items.sort(key=lambda item: not (isinstance(item, Recipe) and item.is_task))
    arguments = []
    for item in items:
        arguments += [item.as_argument(), *_defaults_for(item, recipes)] if isinstance(item, Recipe) else [item]
    return names_as_text(arguments), names


def _defaults_for(task: Recipe, recipes: list[Recipe]) -> list[str]:
    """Give what the recipes set for a task, as arguments to put right after it. An overlay has the last word."""
    by_task = [
        recipe.content.get("defaults_for", {})
        for recipe in sorted(recipes, key=lambda own: own.path.parent == _ROOT / "overlays")
    ]
    return [f"--config={json.dumps(own[task.path.stem])}" for own in by_task if task.path.stem in own]


def show(args: list[str]) -> None:
    """List the recipes, or print one."""
    parser = argparse.ArgumentParser("lightning-imbalance recipes", description=show.__doc__)
    parser.add_argument("name", nargs="?", help="the recipe to print")
    if name := parser.parse_args(args).name:
        print(_find(name).read_text("utf-8"), end="")
        return
    for kind in KINDS:
        print(f"{kind}:")
        for path in sorted((_ROOT / kind).glob("*.yaml")):
            print(f"  {path.stem:<22}{path.read_text('utf-8').splitlines()[0].removeprefix('# ')}")


def _find(name: str) -> Path:
    if name in (recipes := bundled()):
        return recipes[name]
    if Path(name).is_file():
        return Path(name)
    close = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, recipes, 1))
    raise ConfigurationError(f"{name!r} is neither a recipe nor a file.{close} See `lightning-imbalance recipes`.")


def _load(name: str, extended_by: tuple[Path, ...] = ()) -> Iterator[Recipe]:
    if (path := _find(name)) in extended_by:
        raise ConfigurationError(f"{path} extends itself.")
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise ConfigurationError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise ConfigurationError(f"{path} must be a YAML mapping, with keys such as `model`, `data` and `trainer`.")
    if "extends" in content:
        yield from _load(str(content["extends"]), (*extended_by, path))
    yield Recipe(Path(extended_by[0] if extended_by else path).stem, path, content)


def _check_fit(recipes: list[Recipe]) -> None:
    models = [(recipe, recipe.content.get("model")) for recipe in recipes]
    tasks = [
        (recipe, model["class_path"]) for recipe, model in models if isinstance(model, dict) and "class_path" in model
    ]
    if not tasks or not tasks[-1][1].startswith("lightning_imbalance."):
        return
    task, model = tasks[-1][0].name, tasks[-1][1].rpartition(".")[2]
    for recipe in recipes:
        if model not in (suited := recipe.content.get("only_for", [model])):
            raise ConfigurationError(
                f"The recipe {recipe.name!r} is for {' and '.join(suited)}, but the task {task!r} trains {model}."
            )


def _apply_method_options(recipes: list[Recipe]) -> None:
    options = {key: value for recipe in recipes for key, value in recipe.content.get("method_options", {}).items()}
    for recipe in recipes if options else ():
        for callback in (recipe.content.get("trainer") or {}).get("callbacks+", ()):
            arguments = callback.get("init_args", {})
            arguments.update({key: options[key] for key in arguments.keys() & options})
