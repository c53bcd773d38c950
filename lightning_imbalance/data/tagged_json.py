"""Reads tagged sentences from JSON Lines."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_imbalance.data.conll import TAG, Sentence
from lightning_imbalance.data.files import json_records
from lightning_imbalance.errors import DataError, some_of

WORD_KEYS = ("tokens", "words")
_TAG_KEYS = ("tags", "ner_tags", "labels")


def read_tagged_json(path: Path, encoding: str, tag_key: str | None, tag_names: list[str] | None) -> Iterator[Sentence]:
    """Read objects such as ``{"tokens": ["Ann", "left"], "tags": ["B-PER", "O"]}``. A null tag is unlabelled."""
    for number, record in json_records(path, encoding):
        where = f"{path}, line {number}"
        words, tags = _list_at(record, WORD_KEYS, where), _list_at(record, (tag_key,) if tag_key else _TAG_KEYS, where)
        if len(words) != len(tags):
            raise DataError(f"{where}: {len(words)} words have {len(tags)} tags.")
        if words:
            yield number, [str(word) for word in words], [_tag(tag, tag_names, where) for tag in tags]


def _list_at(record: dict[str, Any], keys: tuple[str, ...], where: str) -> list[Any]:
    found = [key for key in keys if isinstance(record.get(key), list)]
    if len(found) != 1:
        raise DataError(f"{where}: expected one list under {some_of(keys)}, but the keys are {some_of(record)}.")
    return record[found[0]]


def _tag(tag: Any, names: list[str] | None, where: str) -> str | None:
    if type(tag) is int:
        if names is None or not 0 <= tag < len(names):
            raise DataError(f"{where}: the tag {tag} is a number without a name. List the names in --data.tag_names.")
        tag = names[tag]
    if tag is not None and not (isinstance(tag, str) and TAG.fullmatch(tag)):
        raise DataError(f"{where}: {tag!r} is not a tag such as O, B-PER or I-PER.")
    return tag
