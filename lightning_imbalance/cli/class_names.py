"""Keeps class names as text. Read as YAML, 007 would be the number 7 and yes would be true."""

import json
from typing import Any

import yaml

from lightning_imbalance.errors import ConfigurationError

_LISTS = ("data.classes", "data.tag_names", "data.label_names", "data.label_columns")
_SINGLES = ("model.positive_class", "data.label_separator", "data.sheet")


def names_as_text(args: list[str]) -> list[str]:
    """Rewrite the flags that take class names, in a form that the parser cannot misread."""
    rewritten, remaining = [], iter(args)
    prior: dict[str, float] = {}
    for arg in remaining:
        flag, has_value, value = arg.partition("=")
        key = flag.removeprefix("--").replace(".init_args.", ".", 1)
        if not flag.startswith("--") or (key not in (*_LISTS, *_SINGLES) and key.partition(".")[0] != "prior"):
            rewritten.append(arg)
            continue
        value = value if has_value else next(remaining, "")
        if key.startswith("prior"):
            prior |= _shares(_as_text(value, flag) if key == "prior" else {flag.removeprefix("--prior."): value})
        else:
            rewritten.append(
                _setting(key, None if value == "null" else value if key in _SINGLES else _as_text(value, flag))
            )
    return rewritten + [f"--prior={json.dumps(prior)}"] * bool(prior)


def restore_names(source: bytes, content: dict[str, Any]) -> bool:
    """Put a config's class names back as its file has them, and tell whether any had been misread."""
    changed = False
    for group, name in (key.split(".") for key in (*_LISTS, *_SINGLES)):
        if (settings := _arguments(content, group)).get(name) is not None:
            text = _arguments(yaml.load(source, yaml.BaseLoader), group).get(name, settings[name])
            changed, settings[name] = changed or text != settings[name], text
    return changed


def _arguments(content: dict[str, Any], group: str) -> dict[str, Any]:
    settings = content.get(group)
    return settings.get("init_args") or settings if isinstance(settings, dict) else {}


def _setting(key: str, value: Any) -> str:
    group, name = key.split(".")
    return "--config=" + json.dumps({group: {"init_args": {name: value}}})


def _as_text(value: str, flag: str) -> Any:
    try:
        return yaml.load(value, yaml.BaseLoader)  # which makes only text, lists and mappings
    except yaml.YAMLError:
        raise ConfigurationError(
            f"{flag} {value} cannot be read. Put names with brackets or commas in quotes."
        ) from None


def _shares(prior: Any) -> dict[str, float]:
    try:
        return {name: float(share) for name, share in prior.items()}
    except (AttributeError, TypeError, ValueError) as _:
        raise ConfigurationError("--prior takes each class's share as a number, as in --prior.ill 0.01.") from None
